//! What the parts with several daemons share: their models, their clock, and their TLS.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use crate::{
    download::{ModelFile, has_files},
    harness::*,
    network::{BRIDGE_ADDRESS, Host},
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A model of this many files of noise, which have equal sizes.
pub fn noise_files(count: usize, total_bytes: usize) -> Vec<ModelFile> {
    let file = |index: usize| ModelFile {
        name: format!("part-{index}.safetensors"),
        content: Content::noise(index as u64, total_bytes / count),
    };
    (0..count).map(file).collect()
}

pub fn node_names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{prefix}{index}")).collect()
}

/// Returns the seconds from now until each of the nodes has published the model. Afterwards, checks
/// their files. `model` is like `default/m`.
pub fn seconds_until_published(
    sandbox: &Sandbox,
    nodes: &[String],
    model: &str,
    files: &[ModelFile],
) -> f64 {
    let started = Instant::now();
    let folders: Vec<_> = nodes
        .iter()
        .map(|node| sandbox.path(&format!("{node}/models/{model}/current")))
        .collect();
    while !folders.iter().all(|folder| Path::new(folder).exists()) {
        assert!(started.elapsed() < DEADLINE, "{model} was never published");
        std::thread::sleep(POLL_INTERVAL);
    }
    let seconds = started.elapsed().as_secs_f64();

    for folder in &folders {
        assert!(
            has_files(folder.as_ref(), files),
            "{folder} has wrong bytes"
        );
    }
    seconds
}

/// A control plane and its daemons that use TLS and a token, as servers on a network must.
pub struct SecureFleet<'a> {
    sandbox: &'a Sandbox,
    control_plane: Server<'a>,
}

const SERVER_NAME: &str = "bench.modelcache";
const SERVER_FLAGS: [&str; 6] = [
    "--tls-cert",
    "cert.pem",
    "--tls-key",
    "key.pem",
    "--token-file",
    "token",
];

impl<'a> SecureFleet<'a> {
    /// It leaves `cert.pem` and `key.pem` in the sandbox. `address` is the control plane's own.
    fn start_on(sandbox: &'a Sandbox, address: &str) -> Self {
        let identity = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).unwrap();
        sandbox.write("cert.pem", identity.cert.pem());
        sandbox.write("key.pem", identity.signing_key.serialize_pem());
        sandbox.write("token", "0123456789abcdef0123456789abcdef");
        let args = [&["controlplane", "--state-dir", "state"], &SERVER_FLAGS[..]].concat();
        Self {
            sandbox,
            control_plane: sandbox.server_on(address, BINARY, &args),
        }
    }

    pub fn on_loopback(sandbox: &'a Sandbox) -> Self {
        Self::start_on(sandbox, "127.0.0.1")
    }

    /// Call it after the first [`Host`] has been made.
    pub fn on_bridge(sandbox: &'a Sandbox) -> Self {
        Self::start_on(sandbox, BRIDGE_ADDRESS)
    }

    /// Starts a daemon on a host, or else on loopback. Its group has its name's first letter.
    pub fn daemon(&self, node: &str, host: Option<&Host>) -> Server<'a> {
        let url = format!("https://{}", self.control_plane.address);
        let own = [
            "daemon",
            "--node",
            node,
            "--group",
            &node[..1],
            "--cache-dir",
            node,
            "--control-plane",
            &url,
        ];
        let trust = ["--tls-ca", "cert.pem", "--tls-server-name", SERVER_NAME];
        let args = [&own[..], &trust, &SERVER_FLAGS].concat();
        let sandbox = self.sandbox;
        let mut daemon = match host {
            Some(host) => host.run(|| sandbox.server_on(&host.address, BINARY, &args)),
            None => sandbox.server(&args),
        };
        daemon.process.logged("connected to");
        daemon
    }

    /// Assigns the model `m`, and returns once its source is resolved.
    pub fn assign(&self, source: &str, groups: &[&str]) {
        let request = json!({ "name": "m", "spec": { "source": source, "nodeGroups": groups } });
        let token = std::fs::read_to_string(self.sandbox.path("token")).unwrap();
        let args = [
            "-cacert",
            "cert.pem",
            "-authority",
            SERVER_NAME,
            "-H",
            &format!("authorization: Bearer {token}"),
            "-d",
            &request.to_string(),
            &self.control_plane.address,
            "modelcache.v1.ControlPlane/AssignModel",
        ];
        self.sandbox
            .spawn_program("grpcurl", &args)
            .finish()
            .succeeds();
    }
}
