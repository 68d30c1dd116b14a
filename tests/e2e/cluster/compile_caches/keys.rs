//! Which pods share an archive, and who may upload one.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::*;

#[test]
fn each_part_of_the_key_misses_and_why_names_it() {
    let lab = turn();
    lab.namespace("keys");
    lab.sh("kubectl create serviceaccount other");
    let _undo = lab.afterwards(
        "kubectl delete serviceaccount other
         kubectl label nodes --all nvidia.com/gpu.product- nvidia.com/cuda.driver-version.full-",
    );
    lab.sh(&format!(
        "kubectl label node node2 nvidia.com/gpu.product=NVIDIA-L4
         kubectl label node {} nvidia.com/cuda.driver-version.full=580.65.06",
        node_name("node3")
    ));
    lab.group("keys", &["node2", "node3"], json!({}));
    lab.lab(&["busybox-image", "lab.local/moving:1", "1"]);

    // These never become Ready, so that the first archive stays the only one.
    let pod = |id: &str| {
        let script = format!("{COMPILE}; test $(hostname) = first");
        let mut pod = Pod::new(id).compiling("keys", &script).on("node1");
        pod.server()["image"] = json!("lab.local/moving:1");
        pod
    };
    let cache = lab.save_kernels(pod("first"));
    for node in ["node2", "node3"] {
        lab.lookup(node, "absent");
    }

    let mut arguments = pod("arguments");
    arguments.server()["args"] = json!(["--quantization=fp8"]);
    lab.create(arguments);
    lab.create(pod("same"));
    lab.create(pod("gpu").on("node2"));
    lab.create(pod("driver").on("node3"));
    lab.create(pod("account").with_spec("serviceAccountName", json!("other")));
    lab.create(pod("keys/namespace"));
    lab.assert_start("same", "Hit", &[]);
    lab.assert_start("keys/namespace", "Miss", &["no compile cache"]);
    for id in ["arguments", "account"] {
        lab.await_running(id);
    }
    lab.lab(&["busybox-image", "lab.local/moving:1", "2"]);
    lab.create(pod("image"));

    for (id, part) in [
        ("arguments", "arguments"),
        ("gpu", "GPU"),
        ("driver", "driver"),
        ("account", "ServiceAccount"),
        ("image", "image digest"),
    ] {
        let cause = format!(
            "the nearest, {}, differs in: {part}",
            text(&cache["metadata"]["name"])
        );
        lab.assert_start(id, "Miss", &[&cause]);
        let why = lab.plugin(&format!("why pod/{id} -o json"));
        assert_eq!(why.code, Some(1));
        assert_eq!(why.json()["compileCache"]["cause"], cause);
        eventually("it has compiled its own", || {
            lab.exec(id, "cat $CUDA_CACHE_PATH/kernel").stdout.trim() == id
        });
    }

    // Their folders have been quiet for longer than an upload waits. They may not upload if they
    // ask, either.
    lab.await_renewals(4);
    let claim = json!({ "quietBytes": 10_240 });
    assert_eq!(
        Caller::of(&lab, "gpu", "node2").advise(&claim)["waitSeconds"],
        2
    );
    assert_eq!(lab.items("compilecaches -A").len(), 1);
}

/// Calls a daemon as a pod's own code could.
pub struct Caller<'a> {
    lab: &'a Lab,
    node: &'a str,
    token_of: String,
}

impl<'a> Caller<'a> {
    pub fn of(lab: &'a Lab, pod: &str, node: &'a str) -> Self {
        let account = lab.pod(pod)["spec"]["serviceAccountName"].clone();
        let token_of = format!(
            "{} --audience modelcache --bound-object-kind Pod --bound-object-name {pod}",
            text(&account)
        );
        Self {
            lab,
            node,
            token_of,
        }
    }

    fn call(&self, method: &str, messages: impl std::fmt::Display) -> Ran {
        let address = self.lab.service("modelcache-node");
        let method = format!("internal.v1.{method}");
        self.lab
            .grpcurl(self.node, &address, &self.token_of, &method, messages)
    }

    fn advise(&self, request: &Value) -> Value {
        self.call("CompileCaches/Advise", request).succeeds().json()
    }

    pub fn grant(&self) -> Value {
        eventually_some("it gets a grant", || {
            let advice = self.advise(&json!({ "quietBytes": 1 }));
            advice.get("upload").cloned()
        })
    }

    /// Offers `archive` as a file of `size` bytes, and then sends `sent`.
    pub fn offer(&self, grant: &Value, archive: &Content, size: u64, sent: &[u8]) -> Ran {
        let file = json!({ "path": "cache.tar", "size": size, "sha256": archive.sha256() });
        let offer = json!({ "seal": { "files": [file] } }).to_string();
        let data = |bytes: &[u8]| json!({ "data": BASE64_STANDARD.encode(bytes) });
        let mut messages = vec![
            json!({ "header": { "grant": grant, "offerBytes": offer.len() } }),
            data(offer.as_bytes()),
        ];
        messages.extend((!sent.is_empty()).then(|| data(sent)));
        messages.push(json!({ "confirm": true }));
        self.call(
            "Uploads/Upload",
            String::from_iter(messages.iter().map(Value::to_string)),
        )
    }

    pub fn upload(&self, grant: &Value, archive: &[u8]) -> Ran {
        self.offer(grant, &Content::new(archive), archive.len() as u64, archive)
    }
}

#[test]
fn a_pod_uploads_only_under_its_own_key_and_gets_no_archive_of_another_account() {
    let lab = turn();
    lab.sh("kubectl create serviceaccount intruder");
    let _undo = lab.afterwards("kubectl delete serviceaccount intruder");
    // Its folder stays empty, so its own container uploads nothing.
    let intruder = Pod::new("intruder")
        .compiling("private", "true")
        .on("node1");
    lab.create(intruder.with_spec("serviceAccountName", json!("intruder")));
    let cache = lab.save_kernels(server("owner", "private"));
    let archive = std::fs::read(archive_on("node1", "h100", &cache)).unwrap();
    let stored_name = format!("_{}", text(&cache["metadata"]["name"]));
    let caller = Caller::of(&lab, "intruder", "node1");

    let mut redirected = caller.grant();
    assert_ne!(redirected["name"], stored_name);
    redirected["name"] = json!(stored_name);
    assert_says(&caller.upload(&redirected, b"forged").stderr, &["grant"]);

    // The node has these bytes, and still asks for them.
    let size = archive.len() as u64;
    let by_digest = caller.offer(&caller.grant(), &Content::new(archive), size, b"");
    assert_says(&by_digest.stdout, &[r#""send""#]);
    assert_ne!(by_digest.code, Some(0));
    let oversized = caller.offer(&caller.grant(), &Content::new("x"), 5 << 30, b"");
    assert_says(&oversized.stderr, &["the limit is 4.0 GiB"]);

    // Of two uploads under its own key, the first wins.
    let second = caller.grant();
    caller.upload(&caller.grant(), b"first").succeeds();
    assert_says(&caller.upload(&second, b"second").stderr, &["first"]);

    let unbound = Caller {
        token_of: "default --audience modelcache".into(),
        ..caller
    };
    assert_says(
        &unbound.call("CompileCaches/Restore", "{}").stderr,
        &["bound to no pod"],
    );
    let source = json!({ "source": format!("push://{}", &stored_name[1..]) });
    assert_eq!(
        lab.lookup_as("default", "node1", source)["reason"],
        "NotAssigned"
    );
    let push = json!({ "name": stored_name });
    let address = lab.service("modelcache");
    let refused = lab.grpcurl(
        "node1",
        &address,
        "default",
        "internal.v1.UploadGrants/Grant",
        push,
    );
    assert_says(&refused.stderr, &["not a valid name"]);

    lab.create(server("next", "private"));
    assert_eq!(lab.kernel_of("next"), "owner");
}
