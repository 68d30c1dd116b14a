//! Starts control planes and daemons, and calls them through a real grpcurl, which is given no
//! proto files.

use super::{BINARY, Process, Ran, Sandbox, Value, eventually, eventually_some, json, text};

/// A modelcache server process: a control plane, a daemon, or `serve`.
pub struct Server<'a> {
    pub(super) sandbox: &'a Sandbox,
    args: Vec<String>,
    pub process: Process,
    pub address: String,
}

/// A random loopback address on Linux, and 127.0.0.1 elsewhere.
pub fn own_loopback() -> String {
    if cfg!(target_os = "linux") {
        format!(
            "127.{}.{}.{}",
            fastrand::u8(1..255),
            fastrand::u8(..),
            fastrand::u8(1..255)
        )
    } else {
        "127.0.0.1".into()
    }
}

impl Sandbox {
    pub fn server(&self, args: &[&str]) -> Server<'_> {
        self.server_of(BINARY, args)
    }

    /// Starts a server, and waits until it listens. Each has a loopback address of its own, so that
    /// nothing can take its port while it restarts.
    pub fn server_of(&self, program: &str, args: &[&str]) -> Server<'_> {
        self.server_on(&own_loopback(), program, args)
    }

    pub fn server_on(&self, host: &str, program: &str, args: &[&str]) -> Server<'_> {
        let listen = format!("{host}:0");
        let mut process = self.spawn_program(program, &[args, &["--listen", &listen]].concat());

        // In a JSON log, a quote and more fields follow the address.
        let rest_of_line = process.logged("listening on ");
        let address = rest_of_line.split('"').next().unwrap().into();
        Server {
            sandbox: self,
            args: args.iter().map(|arg| arg.to_string()).collect(),
            process,
            address,
        }
    }

    pub fn control_plane(&self) -> Server<'_> {
        self.server(&["controlplane", "--state-dir", &self.path("state")])
    }

    /// Starts a daemon, and waits until it has connected. Its cache folder has the node's name.
    pub fn daemon(&self, control_plane: &Server, node: &str, group: &str) -> Server<'_> {
        self.daemon_with(control_plane, node, &["--group", group])
    }

    pub fn daemon_with(&self, control_plane: &Server, node: &str, more: &[&str]) -> Server<'_> {
        self.daemon_at(&format!("http://{}", control_plane.address), node, more)
    }

    pub fn daemon_at(&self, url: &str, node: &str, more: &[&str]) -> Server<'_> {
        let cache = self.path(node);
        let args = [
            "daemon",
            "--control-plane",
            url,
            "--node",
            node,
            "--cache-dir",
            &cache,
        ];
        let mut daemon = self.server(&[&args[..], more].concat());
        daemon.process.logged("connected to");
        daemon
    }
}

impl Server<'_> {
    /// Starts a server that has ended again, on the same address.
    pub fn start_again(&mut self) {
        self.start_again_as(BINARY);
    }

    pub fn start_again_as(&mut self, program: &str) {
        let args: Vec<_> = self
            .args
            .iter()
            .map(String::as_str)
            .chain(["--listen", &self.address])
            .collect();
        self.process = self.sandbox.spawn_program(program, &args);
        self.process.logged("listening on ");
    }

    pub fn grpcurl(&self, args: &[&str]) -> Ran {
        self.sandbox
            .spawn_program("grpcurl", &[&["-plaintext", &self.address], args].concat())
            .finish()
    }

    /// Starts a call, and does not wait for its end. `method` is like `NodeCache/Lookup`.
    pub fn begin(&self, method: &str, request: Value) -> Process {
        let request = request.to_string();
        let method = format!("modelcache.v1.{method}");
        self.sandbox.spawn_program(
            "grpcurl",
            &[
                "-plaintext",
                "-emit-defaults",
                "-d",
                &request,
                &self.address,
                &method,
            ],
        )
    }

    #[track_caller]
    pub fn call(&self, method: &str, request: Value) -> Value {
        self.begin(method, request).finish().succeeds().json()
    }

    /// Checks that the call fails, with all of `parts` in its code and message.
    #[track_caller]
    pub fn refuses(&self, method: &str, request: Value, parts: &[&str]) {
        let ran = self.begin(method, request).finish();
        assert_ne!(ran.code, Some(0), "{ran:?}");
        super::assert_says(&ran.stderr, parts);
    }

    #[track_caller]
    pub fn assign(&self, name: &str, source: &str, group: &str) -> Value {
        self.assign_spec(name, json!({ "source": source, "nodeGroups": [group] }))
    }

    /// Assigns `o/<name>` to the group `default`, and waits for it.
    #[track_caller]
    pub fn cache(&self, name: &str, nodes: usize) {
        self.assign(name, &format!("o/{name}"), "default");
        self.wait(name, nodes).succeeds();
    }

    #[track_caller]
    pub fn unassign(&self, name: &str) {
        self.call("ControlPlane/UnassignModel", json!({ "name": name }));
    }

    #[track_caller]
    pub fn assign_spec(&self, name: &str, spec: Value) -> Value {
        let request = json!({ "name": name, "spec": spec });
        self.call("ControlPlane/AssignModel", request)["model"].clone()
    }

    #[track_caller]
    pub fn model(&self, name: &str) -> Value {
        self.call("ControlPlane/GetModel", json!({ "name": name }))["model"].clone()
    }

    /// Waits until the model's condition reads like `Stalled=True/NoSpace`, and returns its
    /// message.
    #[track_caller]
    pub fn await_condition(&self, name: &str, wanted: &str) -> String {
        eventually_some(wanted, || condition(&self.model(name), wanted))
    }

    /// The value of a metric. `name` is the full name of a series, with its labels.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        self.page("/metrics")
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap()
    }

    /// The body of the response to an HTTP GET.
    #[track_caller]
    pub fn page(&self, path: &str) -> String {
        let url = format!("http://{}{path}", self.address);
        self.sandbox
            .spawn_program("curl", &["-sf", &url])
            .finish()
            .succeeds()
            .stdout
    }

    /// Waits until this many daemons are connected. Until then, a restarted control plane may show
    /// a status that it stored earlier.
    #[track_caller]
    pub fn await_connected(&self, daemons: usize) {
        eventually(&format!("{daemons} daemons are connected"), || {
            let nodes = &self.call("ControlPlane/ListNodes", json!({}))["nodes"];
            (0..daemons).all(|index| nodes[index]["connected"] == true)
        });
    }

    /// Runs `modelcache wait`, until the model is ready on this many nodes.
    pub fn wait(&self, name: &str, nodes: usize) -> Ran {
        self.sandbox.run(&[
            "wait",
            name,
            "--control-plane",
            &self.address,
            "--nodes",
            &nodes.to_string(),
        ])
    }

    #[track_caller]
    pub fn lookup(&self, request: Value) -> Value {
        self.call("NodeCache/Lookup", request)
    }

    /// Checks that a lookup is a hit now, and returns the model's folder.
    #[track_caller]
    pub fn hit(&self, request: Value) -> String {
        let answer = self.lookup(request);
        assert_eq!(answer["hit"], true, "{answer}");
        text(&answer["path"]).into()
    }

    /// Checks that a lookup is a miss now, and returns the reason.
    #[track_caller]
    pub fn miss(&self, request: Value) -> String {
        let answer = self.lookup(request);
        assert_eq!(
            (&answer["hit"], text(&answer["path"])),
            (&json!(false), ""),
            "{answer}"
        );
        text(&answer["reason"]).into()
    }

    /// Calls Ensure, and returns the model's folder.
    #[track_caller]
    pub fn ensure(&self, request: Value) -> String {
        // Wait until the daemon knows the name. Ensure itself waits only two seconds for that,
        // which a busy disk can exceed.
        if request["name"].is_string() {
            eventually("the daemon knows it", || {
                self.lookup(request.clone())["reason"] != "NotAssigned"
            });
        }
        self.begin("NodeCache/Ensure", request).ensured()
    }
}

impl Process {
    pub fn messages(&self) -> Vec<Value> {
        super::process::messages(&self.stdout())
    }

    /// Waits until an Ensure call ends with a hit, and returns the model's folder.
    #[track_caller]
    pub fn ensured(&mut self) -> String {
        self.finish().succeeds();
        let last = self.messages().pop().unwrap();
        assert_eq!(last["hit"], true, "{last}");
        text(&last["path"]).into()
    }
}

/// The message of the condition that reads like `Ready=True/Cached`, if the object has it.
pub fn condition(object: &Value, wanted: &str) -> Option<String> {
    let is_wanted = |condition: &&Value| {
        let kind = text(&condition["type"]);
        let status = text(&condition["status"]);
        let reason = text(&condition["reason"]);
        format!("{kind}={status}/{reason}") == wanted
    };
    let conditions = object["status"]["conditions"].as_array()?;
    let found = conditions.iter().find(is_wanted)?;
    Some(text(&found["message"]).into())
}
