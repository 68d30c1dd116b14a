//! Control planes and daemons, called through a real grpcurl that has no proto files.

use super::{BINARY, Process, Ran, Sandbox, Value, eventually, eventually_some, json, text};

pub struct Server<'a> {
    sandbox: &'a Sandbox,
    args: Vec<String>,
    pub process: Process,
    pub address: String,
}

pub fn own_loopback() -> String {
    let own = format!(
        "127.{}.{}.{}",
        fastrand::u8(1..255),
        fastrand::u8(..),
        fastrand::u8(1..255)
    );
    if cfg!(target_os = "linux") {
        own
    } else {
        "127.0.0.1".into()
    }
}

impl Sandbox {
    pub fn server(&self, args: &[&str]) -> Server<'_> {
        self.server_of(BINARY, args)
    }

    /// Each server has a loopback address of its own, so nothing can take its port while it restarts.
    pub fn server_of(&self, program: &str, args: &[&str]) -> Server<'_> {
        let listen = format!("{}:0", own_loopback());
        let mut process = self.spawn_program(program, &[args, &["--listen", &listen]].concat());
        // A log in JSON goes on after the address.
        let address = process
            .logged("listening on ")
            .split('"')
            .next()
            .unwrap()
            .into();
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

    /// Returns once it is connected. Its cache folder has the node's name.
    pub fn daemon(&self, control_plane: &Server, node: &str, group: &str) -> Server<'_> {
        self.daemon_with(control_plane, node, &["--group", group])
    }

    pub fn daemon_with(&self, control_plane: &Server, node: &str, more: &[&str]) -> Server<'_> {
        self.daemon_at(&format!("http://{}", control_plane.address), node, more)
    }

    pub fn daemon_at(&self, url: &str, node: &str, more: &[&str]) -> Server<'_> {
        let cache = self.path(node);
        let mut daemon = self.server(
            &[
                &[
                    "daemon",
                    "--control-plane",
                    url,
                    "--node",
                    node,
                    "--cache-dir",
                    &cache,
                ],
                more,
            ]
            .concat(),
        );
        daemon.process.logged("connected to");
        daemon
    }
}

impl Server<'_> {
    /// After it has ended, starts it on the same address.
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

    /// `method` is like `NodeCache/Lookup`.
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
        self.call(
            "ControlPlane/AssignModel",
            json!({ "name": name, "spec": spec }),
        )["model"]
            .clone()
    }

    #[track_caller]
    pub fn model(&self, name: &str) -> Value {
        self.call("ControlPlane/GetModel", json!({ "name": name }))["model"].clone()
    }

    /// Waits until the model's condition reads like `Stalled=True/NoSpace`, and returns its message.
    #[track_caller]
    pub fn await_condition(&self, name: &str, wanted: &str) -> String {
        eventually_some(wanted, || condition(&self.model(name), wanted))
    }

    /// `name` is a whole series, with its labels.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        self.page("/metrics")
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap()
    }

    #[track_caller]
    pub fn page(&self, path: &str) -> String {
        let url = format!("http://{}{path}", self.address);
        self.sandbox
            .spawn_program("curl", &["-sf", &url])
            .finish()
            .succeeds()
            .stdout
    }

    /// Until then, a restarted control plane may show a status that it stored earlier.
    #[track_caller]
    pub fn await_connected(&self, daemons: usize) {
        eventually(&format!("{daemons} daemons are connected"), || {
            let nodes = &self.call("ControlPlane/ListNodes", json!({}))["nodes"];
            (0..daemons).all(|index| nodes[index]["connected"] == true)
        });
    }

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
    pub fn lookup(&self, question: Value) -> Value {
        self.call("NodeCache/Lookup", question)
    }

    /// The folder of a model that must be a hit now.
    #[track_caller]
    pub fn hit(&self, question: Value) -> String {
        let answer = self.lookup(question);
        assert_eq!(answer["hit"], true, "{answer}");
        text(&answer["path"]).into()
    }

    /// The reason for what must be a miss now.
    #[track_caller]
    pub fn miss(&self, question: Value) -> String {
        let answer = self.lookup(question);
        assert_eq!(
            (&answer["hit"], text(&answer["path"])),
            (&json!(false), ""),
            "{answer}"
        );
        text(&answer["reason"]).into()
    }

    #[track_caller]
    pub fn ensure(&self, question: Value) -> String {
        // Ensure gives a name two seconds to arrive, which a busy disk can exceed.
        if question["name"].is_string() {
            eventually("the daemon knows it", || {
                self.lookup(question.clone())["reason"] != "NotAssigned"
            });
        }
        self.begin("NodeCache/Ensure", question).ensured()
    }
}

impl Process {
    pub fn messages(&self) -> Vec<Value> {
        super::process::messages(&self.stdout())
    }

    /// The folder that an Ensure ends with.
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
    let reads = |it: &&Value| {
        format!(
            "{}={}/{}",
            text(&it["type"]),
            text(&it["status"]),
            text(&it["reason"])
        ) == wanted
    };
    Some(
        text(
            &object["status"]["conditions"]
                .as_array()?
                .iter()
                .find(reads)?["message"],
        )
        .into(),
    )
}
