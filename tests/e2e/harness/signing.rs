//! Makes keys and certificates with OpenSSL, and signs with the real `model-signing` and cosign.

use std::{fs, path::Path};

use super::{Content, Sandbox, Value, files_in, json};

pub const CURVES: [&str; 3] = ["P-256", "P-384", "P-521"];
/// Any request of a signing tool that is not for this machine goes to a closed port.
const NO_NETWORK: &str = "export HTTPS_PROXY=http://127.0.0.1:9 COSIGN_PASSWORD=";

impl Sandbox {
    /// Writes `<name>.key` and `<name>.pem`, and returns the public key.
    pub fn key(&self, name: &str, curve: &str) -> String {
        self.shell(&format!(
            "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:{curve} -out {name}.key
             openssl pkey -in {name}.key -pubout | tee {name}.pem"
        ))
    }

    /// Writes a key and `<name>.crt`. Without an issuer, the certificate is a root.
    pub fn certificate(&self, name: &str, curve: &str, issuer: &str, days: i32, extension: &str) {
        self.key(name, curve);
        let signed_by = match issuer {
            "" => format!("-signkey {name}.key"),
            _ => format!("-CA {issuer}.crt -CAkey {issuer}.key"),
        };
        let extensions = self.write(&format!("{name}.ext"), extension);
        self.shell(&format!(
            "openssl req -new -key {name}.key -subj /CN={name} |
               openssl x509 -req {signed_by} -days {days} -extfile {extensions} -out {name}.crt"
        ));
    }

    /// Writes `model.sig` into the folder. `more` are further flags.
    pub fn sign(&self, folder: &str, key: &str, more: &str) {
        self.sign_as(folder, &format!("key --private_key {key}.key {more}"));
    }

    pub fn sign_as(&self, folder: &str, method: &str) {
        self.shell(&format!(
            "{NO_NETWORK}; model_signing sign {method} --signature {folder}/model.sig {folder}"
        ));
    }

    /// `more` are further flags.
    pub fn cosign(&self, image: &str, key: &str, more: &str) {
        self.shell(&format!(
            "{NO_NETWORK}
             cosign import-key-pair --yes --key {key}.key --output-key-prefix {key}-cosign
             cosign sign --yes --key {key}-cosign.key --use-signing-config=false \
               --tlog-upload=false --allow-http-registry {more} {image}"
        ));
    }

    /// Each file of a folder, with its content.
    pub fn read_folder(&self, folder: &str) -> Vec<(String, Content)> {
        let folder = self.path(folder);
        let read = |name: String| {
            let content = Content::new(fs::read(Path::new(&folder).join(&name)).unwrap());
            (name, content)
        };
        files_in(Path::new(&folder)).into_iter().map(read).collect()
    }

    /// Makes a folder the branch `main` of a repository on the Hub, and returns the commit.
    pub fn publish(&self, folder: &str, repo: &str) -> String {
        let files = self.read_folder(folder);
        let files = Vec::from_iter(files.iter().map(|(name, it)| (name.as_str(), it)));
        self.origin.push(repo, "main", &files)
    }

    /// Writes the ModelPolicy `rules` to `policy.yaml`, and returns that path.
    pub fn policy(&self, spec: Value) -> String {
        let metadata = json!({ "name": "rules" });
        let policy = json!({ "kind": "ModelPolicy", "metadata": metadata, "spec": spec });
        self.write("policy.yaml", policy.to_string())
    }
}
