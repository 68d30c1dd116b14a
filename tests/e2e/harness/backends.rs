//! Starts real object stores, a registry and a proxy. None of them is allowed to contact its
//! vendor.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{Content, Process, Ran, Sandbox, Value, Wire, eventually, json, servers::own_loopback};

pub const MINIO_KEYS: [(&str, &str); 2] = [
    ("AWS_ACCESS_KEY_ID", "tester"),
    ("AWS_SECRET_ACCESS_KEY", "minio-password"),
];
const UPLOAD: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/e2e/harness/upload.py"
);

/// Where servers and their clients run.
#[derive(Clone)]
pub struct Site<'a> {
    pub sandbox: &'a Sandbox,
    pub host: String,
    /// The prefix of a command that makes it run there. It is empty for this machine.
    pub entry: Vec<&'static str>,
}

/// A running object store, registry or proxy.
pub struct Backend<'a> {
    site: Site<'a>,
    kind: &'static str,
    pub process: Process,
    pub url: String,
    /// The environment variables that a client needs to use it.
    pub variables: Vec<(&'static str, String)>,
}

impl Sandbox {
    /// A site on this machine, with a loopback address of its own.
    pub fn site(&self) -> Site<'_> {
        Site {
            sandbox: self,
            host: own_loopback(),
            entry: Vec::new(),
        }
    }
}

impl<'a> Site<'a> {
    pub fn spawn(&self, variables: &[(&str, &str)], command: &[&str]) -> Process {
        let command = [&self.entry, command].concat();
        self.sandbox
            .spawn_with(variables, command[0], &command[1..])
    }

    /// Starts a server, and waits until it answers.
    fn start(
        &self,
        kind: &'static str,
        url: String,
        variables: &[(&str, &str)],
        command: &[&str],
    ) -> Backend<'a> {
        let mut process = self.spawn(variables, command);
        eventually(&format!("{kind} answers"), || {
            assert!(
                !process.has_ended(),
                "{kind} has ended: {}",
                process.stdout()
            );
            self.is_ready(&url)
        });

        Backend {
            site: self.clone(),
            kind,
            process,
            url,
            variables: Vec::new(),
        }
    }

    /// Whether a server answers MinIO's health check with anything but 503. For the other servers,
    /// an error status is enough to show that they are up.
    fn is_ready(&self, url: &str) -> bool {
        let probe = format!("{url}/minio/health/cluster");
        let curl = [
            "curl",
            "-sk",
            "-o",
            "/dev/null",
            "-w",
            "%{http_code}",
            &probe,
        ];
        let status = self.spawn(&[], &curl).finish().stdout;
        // curl prints 000 if it gets no response.
        status != "000" && status != "503"
    }

    /// Creates a folder with a random suffix in the sandbox.
    fn folder(&self, name: &str) -> String {
        let folder = self
            .sandbox
            .path(&format!("{name}-{:08x}", fastrand::u32(..)));
        fs::create_dir(&folder).unwrap();
        folder
    }

    pub fn minio(&self, settings: &[(&str, &str)]) -> Backend<'a> {
        self.start_minio("http", &self.folder("certificates"), settings)
    }

    /// Starts MinIO with TLS. Also returns the certificate file of its CA, which is named "Example
    /// Corp Root".
    pub fn minio_with_tls(&self, settings: &[(&str, &str)]) -> (Backend<'a>, String) {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, "Example Corp Root");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();

        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([self.host.clone()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();

        let folder = self.folder("certificates");
        for (name, pem) in [
            ("public.crt", certificate.pem()),
            ("private.key", key.serialize_pem()),
            ("ca.pem", authority.pem()),
        ] {
            fs::write(format!("{folder}/{name}"), pem).unwrap();
        }

        let minio = self.start_minio("https", &folder, settings);
        (minio, format!("{folder}/ca.pem"))
    }

    /// Starts MinIO. `certificates` is a folder, which for HTTPS has `public.crt` and
    /// `private.key`.
    pub fn start_minio(
        &self,
        scheme: &str,
        certificates: &str,
        settings: &[(&str, &str)],
    ) -> Backend<'a> {
        let address = format!("{}:{}", self.host, fastrand::u16(20_000..30_000));
        let defaults = [
            ("MINIO_ROOT_USER", MINIO_KEYS[0].1),
            ("MINIO_ROOT_PASSWORD", MINIO_KEYS[1].1),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ];
        let command = [
            "minio",
            "server",
            "--address",
            &address,
            "--certs-dir",
            certificates,
            &self.folder("minio"),
        ];
        let mut backend = self.start(
            "s3",
            format!("{scheme}://{address}"),
            &[&defaults, settings].concat(),
            &command,
        );

        backend.variables = MINIO_KEYS.map(|(name, value)| (name, value.into())).into();
        backend
            .variables
            .push(("AWS_ENDPOINT_URL", backend.url.clone()));
        if scheme == "https" {
            let bundle = format!("{certificates}/ca.pem");
            backend.variables.push(("AWS_CA_BUNDLE", bundle));
        }
        backend
    }

    pub fn azurite(&self) -> Backend<'a> {
        let url = format!("http://{}:10000", self.host);
        let key = "YXp1cml0ZS1wYXNzd29yZA==";
        let command = [
            "azurite-blob",
            "--blobHost",
            &self.host,
            "--inMemoryPersistence",
            "--disableTelemetry",
            "--skipApiVersionCheck",
            "--silent",
        ];
        let mut backend = self.start(
            "azure",
            url.clone(),
            &[("AZURITE_ACCOUNTS", &format!("tester:{key}"))],
            &command,
        );

        let connection = format!(
            "DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={key};\
             BlobEndpoint={url}/tester;"
        );
        backend.variables = vec![("AZURE_STORAGE_CONNECTION_STRING", connection)];
        backend
    }

    pub fn gcs_emulator(&self) -> Backend<'a> {
        let command = [
            "gcp-storage-emulator",
            "start",
            "--host",
            &self.host,
            "--port",
            "9023",
            "--in-memory",
            "--quiet",
        ];
        let mut backend = self.start("gcs", format!("http://{}:9023", self.host), &[], &command);
        backend.variables = vec![("STORAGE_EMULATOR_HOST", backend.url.clone())];
        backend
    }

    pub fn registry(&self, auth: Value) -> Backend<'a> {
        let address = format!("{}:5000", self.host);
        let folder = self.folder("registry");
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": folder } },
            "http": { "addr": address },
            "auth": auth,
        });
        let file = self.sandbox.write("registry.yaml", config.to_string());
        let mut backend = self.start(
            "registry",
            format!("http://{address}"),
            &[],
            &["docker-registry", "serve", &file],
        );
        backend.variables = vec![("OCI_PLAIN_HTTP", "true".into())];
        backend
    }

    /// Starts an HTTP proxy, which logs each request to stdout. Its URL includes its password.
    pub fn proxy(&self) -> Backend<'a> {
        let config = format!(
            "Port 8888\nListen {}\nMaxClients 200\nLogLevel Connect\nBasicAuth me proxy-password\n",
            self.host
        );
        let command = [
            "tinyproxy",
            "-d",
            "-c",
            &self.sandbox.write("tinyproxy.conf", config),
        ];
        self.start(
            "proxy",
            format!("http://me:proxy-password@{}:8888", self.host),
            &[],
            &command,
        )
    }
}

impl Backend<'_> {
    /// The variables that a client needs, in the form that [`Sandbox::pull_with`] takes.
    pub fn access(&self) -> Vec<(&str, &str)> {
        self.variables
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .collect()
    }

    pub fn host(&self) -> &str {
        &self.site.host
    }

    /// The URI of a key in the bucket `models`.
    pub fn uri(&self, key: &str) -> String {
        match self.kind {
            "registry" => format!("{}/{key}", self.url.replace("http:", "oci:")),
            kind => format!(
                "{}://models/{key}",
                kind.replace("gcs", "gs").replace("azure", "az")
            ),
        }
    }

    pub fn pull(&self, key: &str, more: &[&str]) -> Ran {
        self.site
            .sandbox
            .pull_with(&self.access(), &[&[self.uri(key).as_str()], more].concat())
    }

    /// Points the clients' variables at a new relay to this server, and returns the relay.
    pub fn through_wire(&mut self) -> Wire {
        let address = self.url.trim_start_matches("http://");
        let wire = Wire::to(address);
        for (_, value) in &mut self.variables {
            *value = value.replace(address, &wire.address);
        }
        wire
    }

    pub fn upload(&self, objects: &[(&str, &Content)]) {
        self.upload_as(None, objects);
    }

    /// Uploads objects to the bucket `models`. `how` applies only to S3, and `upload.py` explains
    /// its values.
    pub fn upload_as(&self, how: Option<&str>, objects: &[(&str, &Content)]) {
        let sandbox = self.site.sandbox;
        let mut job = serde_json::Map::new();
        for (key, content) in objects {
            let bytes = content.read(0, content.size() as usize);
            let file = sandbox.write(content.sha256(), bytes);
            job.insert(key.to_string(), json!({ "file": file, "how": how }));
        }

        let command = [
            "kserve-python",
            UPLOAD,
            self.kind,
            &self.url,
            "models",
            &sandbox.write("job.json", json!(job).to_string()),
        ];
        self.site
            .spawn(
                &[&self.access()[..], &[("AWS_EC2_METADATA_DISABLED", "true")]].concat(),
                &command,
            )
            .finish()
            .succeeds();

        for (_, content) in objects {
            let _ = fs::remove_file(sandbox.path(content.sha256()));
        }
    }
}
