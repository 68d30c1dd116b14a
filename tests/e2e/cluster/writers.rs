//! CacheWriters, run as real Jobs.

use super::{lab::*, pod::Pod};
use crate::harness::*;

const RUNS: &str =
    "jobs,pods,secrets,pvc,pv -n modelcache-init -l app.kubernetes.io/component=writer";

impl Lab {
    /// Creates a CacheWriter that runs `script`. The script has the source in `$0`, and starts in
    /// its output folder.
    pub fn writer(&self, name: &str, script: &str, mut spec: Value) {
        let container = json!({
            "image": "lab.local/busybox:1",
            "command": ["sh", "-ec", format!("cd $1; {script}")],
        });
        for (field, value) in container.as_object().unwrap() {
            spec["container"][field] = spec["container"].get(field).unwrap_or(value).clone();
        }
        spec["allowedNamespaces"] = spec.get("allowedNamespaces").cloned().unwrap_or(json!({}));
        self.try_resource("CacheWriter", name, spec).succeeds();
    }

    pub fn written(&self, name: &str, writer: &str, group: &str) {
        let spec = json!({
            "source": format!("made-up://{name}"),
            "writer": writer,
            "nodeGroups": [group],
        });
        self.try_resource("CachedModel", name, spec).succeeds();
    }

    #[track_caller]
    pub fn await_running_writer(&self) -> Value {
        let what = "pods -n modelcache-init -l app.kubernetes.io/component=writer \
            --field-selector status.phase=Running";
        eventually_some("a writer runs", || {
            self.items(what)
                .into_iter()
                .find(|it| it["metadata"]["deletionTimestamp"].is_null())
        })
    }

    #[track_caller]
    fn await_no_run(&self, group: &str, nodes: &[&str]) {
        let has_folder = |node: &&str| {
            on_disk(node, &format!("/srv/{group}/writing"))
                .read_dir()
                .unwrap()
                .next()
                .is_some()
        };
        eventually("nothing of any run is left", || {
            self.items(RUNS).is_empty() && !nodes.iter().any(has_folder)
        });
    }
}

#[test]
fn one_confined_job_writes_a_made_up_scheme_for_all_nodes_and_a_pod_reads_it() {
    let lab = turn();
    lab.group(
        "w",
        &["node2", "node3"],
        json!({ "tolerations": [{ "key": "gpu", "operator": "Exists" }] }),
    );
    lab.await_nodes("cng w", 2, 2);
    lab.sh(
        "kubectl create secret generic vendor --from-literal TOKEN=allowed \
         --from-literal OTHER=withheld",
    );
    let script = "echo \"$0 $TOKEN ${OTHER:-} $(id -u)\" > called; \
            ls /var/run/secrets/* > keys; ls -A .. . > seen
        head -c 5000000 /dev/urandom > w.bin; ln -s w.bin link; \
            until [ -e /tmp/go ]; do sleep 0.1; done";
    let container = json!({ "env": [{ "name": "ADMINS", "value": "private" }] });
    lab.writer(
        "vendor",
        script,
        json!({ "secretKeys": ["TOKEN", "ABSENT"], "container": container }),
    );
    let writes = lab.writes().len();
    let source = "made-up://a b/$(ADMINS);x";
    let spec = json!({
        "source": source,
        "writer": "vendor",
        "nodeGroups": ["w"],
        "secretRef": { "name": "vendor" },
    });
    lab.try_resource("CachedModel", "made", spec).succeeds();
    lab.create(Pod::new("app").labelled("made"));

    let mut pod = lab.await_running_writer();
    let name = text(&pod["metadata"]["name"]).to_owned();
    lab.await_condition("cmodel made", "Ready=False/Writing");
    assert_eq!(
        pod["metadata"]["labels"]["sidecar.istio.io/inject"],
        "false"
    );
    assert_eq!(pod["spec"]["tolerations"][0]["key"], "gpu");
    pod["metadata"] = json!({ "name": "as-restricted", "namespace": "default" });
    lab.sh(&format!(
        "kubectl create --dry-run=server -f {}",
        lab.sandbox.write("pod.json", pod.to_string())
    ));
    lab.sh(&format!(
        "kubectl -n modelcache-init exec {name} -- touch /tmp/go || true"
    ));

    lab.await_condition("cmodel made", "Ready=True/Cached");
    let read = |node, name| std::fs::read(current(node, "w", "made").join(name)).unwrap();
    assert_eq!(
        read("node2", "called"),
        format!("{source} allowed  65532\n").as_bytes()
    );
    assert_eq!(read("node2", "keys"), b"TOKEN\n");
    assert_eq!(
        read("node2", "seen"),
        b".:\ncalled\nkeys\nseen\n\n..:\nmodels\n"
    );
    let weights = Content::new(read("node2", "w.bin"));
    assert!(
        weights.size() == 5_000_000 && weights.is_in(&current("node3", "w", "made").join("link"))
    );
    lab.await_running("app");
    assert_says(
        &lab.exec("app", "sha256sum /mnt/models/made/w.bin").stdout,
        &[weights.sha256()],
    );
    let status = lab.get("cmodel made")["status"].clone();
    assert_eq!(
        (text(&status["verification"]), &status["files"]),
        ("Recorded", &json!(5))
    );
    assert!(status["peerBytes"].as_u64() > Some(5_000_000), "{status}");
    assert_eq!(
        lab.lookup_as("default", "node3", json!({ "source": source }))["hit"],
        true
    );

    lab.await_no_run("w", &["node2", "node3"]);
    assert_eq!(
        lab.writes()[writes..]
            .iter()
            .filter(|it| it.starts_with("patch") && it.contains("/jobs/"))
            .count(),
        1
    );
    lab.sh("kubectl delete cachewriter vendor; kubectl delete secret vendor");
    lab.await_renewals(2);
    lab.await_condition("cmodel made", "Ready=True/Cached");
}

#[test]
fn kserves_initializer_and_our_own_image_work_as_writers() {
    let lab = turn();
    lab.lab(&["kserve-image", "node1"]);
    let minio = super::sources::site(&lab).minio(&[]);
    let content = Content::noise(93, 3 * MIB);
    minio.upload(&[("ranker/w.bin", &content), ("ranker/notes.md", &content)]);
    lab.namespace("search");
    // With an endpoint and keys, neither client looks for an instance's identity.
    let literals: String = minio.access()[..3]
        .iter()
        .map(|(name, value)| format!(" --from-literal {name}={value}"))
        .collect();
    let manifests =
        documented("writer").replace("kserve/storage-initializer:v0.21.0", "lab.local/kserve:1");
    lab.sh(&format!(
        "kubectl -n search create secret generic s3 {literals}; \
             kubectl -n modelcache-init create serviceaccount fetcher
         kubectl apply -f {}",
        lab.sandbox.write("writer.yaml", manifests)
    ));
    let keys = lab.get("cachewriter kserve")["spec"]["secretKeys"].clone();
    let own =
        json!({ "allowedNamespaces": {}, "secretKeys": keys, "serviceAccountName": "fetcher" });
    lab.try_resource("CacheWriter", "own", own).succeeds();
    let mut spec = lab.get("cmodel ranker -n search")["spec"].clone();
    spec["writer"] = json!("own");
    spec["exclude"] = json!(["*.md"]);
    lab.cache_in("search", "own", spec);
    for (name, files) in [("ranker", &["notes.md", "w.bin"][..]), ("own", &["w.bin"])] {
        lab.await_condition(&format!("cmodel {name} -n search"), "Ready=True/Cached");
        let folder = on_disk("node1", &format!("/srv/h100/models/search/{name}/current"));
        assert!(
            files_in(&folder) == files && content.is_in(&folder.join("w.bin")),
            "{:?}",
            files_in(&folder)
        );
    }
}

#[test]
fn each_way_of_failing_has_its_reason_and_publishes_nothing() {
    let lab = turn();
    lab.sh("kubectl create secret generic loud --from-literal TOKEN=hunter2");
    let closed = json!({ "allowedNamespaces": { "matchLabels": { "team": "other" } } });
    let huge = json!({ "resources": { "requests": { "cpu": 999 } } });
    let absent = json!({ "image": "lab.local/absent", "imagePullPolicy": "Never" });
    let cases = [
        (
            "closed",
            "touch w",
            closed,
            "NamespaceNotAllowed",
            "namespace default",
        ),
        (
            "refused",
            "touch w",
            json!({ "serviceAccountName": "absent" }),
            "WriterRefused",
            "absent",
        ),
        (
            "huge",
            "touch w",
            json!({ "container": huge, "startDeadlineSeconds": 8 }),
            "WriterUnschedulable",
            "Insufficient cpu",
        ),
        (
            "unpulled",
            "touch w",
            json!({ "container": absent }),
            "WriterImageUnavailable",
            "lab.local/absent",
        ),
        (
            "exits",
            "touch w; echo $TOKEN is wrong; exit 7",
            json!({ "attempts": 2, "secretKeys": ["TOKEN"] }),
            "WriterFailed",
            r#"7; its last lines: "… is wrong" (attempt 2 of 2"#,
        ),
        (
            "hangs",
            "trap 'exit 0' TERM; touch w; sleep 999 & wait",
            json!({ "activeDeadlineSeconds": 15 }),
            "WriterTimedOut",
            "15 s",
        ),
        (
            "idle",
            "mkdir empty",
            json!({}),
            "WriterOutputUnusable",
            "no file",
        ),
        (
            "greedy",
            "head -c 2000000 /dev/zero > w; sleep 999",
            json!({ "maxSize": "1Mi" }),
            "WriterOutputTooLarge",
            "1.0 MiB",
        ),
        (
            "linking",
            "touch w; ln -s ../../passport.json out",
            json!({}),
            "WriterOutputUnusable",
            "outside its folder",
        ),
        (
            "special",
            "touch w; mkfifo pipe",
            json!({}),
            "WriterOutputUnusable",
            "special file",
        ),
    ];
    for (name, script, mut spec, ..) in cases.clone() {
        spec["attempts"] = spec.get("attempts").cloned().unwrap_or(json!(1));
        lab.writer(name, script, spec);
        let spec = json!({
            "source": "made-up://m",
            "writer": name,
            "nodeGroups": ["h100"],
            "secretRef": { "name": "loud" },
        });
        lab.try_resource("CachedModel", name, spec).succeeds();
    }
    lab.written("lost", "nobody", "h100");
    lab.await_condition("cmodel lost", "Stalled=True/UnknownWriter");
    for (name, _, _, reason, words) in &cases {
        assert_says(
            &lab.await_condition(&format!("cmodel {name}"), &format!("Stalled=True/{reason}")),
            &[words],
        );
    }
    for (name, ..) in &cases {
        let entries = files_in(&on_disk(
            "node1",
            &format!("/srv/h100/models/default/{name}"),
        ));
        assert!(
            entries.iter().all(|it| it == "progress.txt"),
            "{name}: {entries:?}"
        );
    }

    lab.writer("exits", "touch mended", json!({}));
    lab.sh("kubectl -n modelcache-init create serviceaccount absent");
    for name in ["exits", "refused"] {
        lab.await_condition(&format!("cmodel {name}"), "Ready=True/Cached");
    }
    lab.sh("kubectl delete cmodel --all");
    lab.await_no_run("h100", &["node1"]);
}

#[test]
fn no_job_starts_before_its_keys_are_copied_and_the_copy_belongs_to_the_runs_claim() {
    let lab = turn();
    lab.sh("kubectl create secret generic held --from-literal TOKEN=t
            kubectl -n modelcache-init create quota no-secrets --hard secrets=0
            kubectl -n modelcache-init wait quota/no-secrets \
                --for jsonpath={.status.hard.secrets}=0 --timeout 200s");
    lab.writer("keyed", "sleep 999", json!({ "secretKeys": ["TOKEN"] }));
    let spec = json!({
        "source": "made-up://m",
        "writer": "keyed",
        "nodeGroups": ["h100"],
        "secretRef": { "name": "held" },
    });
    lab.try_resource("CachedModel", "keyed", spec).succeeds();
    assert_says(
        &lab.await_condition("cmodel keyed", "Stalled=True/WriterRefused"),
        &["Secret", "no-secrets"],
    );
    let of_run = |kind| {
        lab.items(&format!(
            "{kind} -n modelcache-init -l app.kubernetes.io/component=writer"
        ))
    };
    assert!(of_run("jobs").is_empty());

    lab.sh("kubectl -n modelcache-init delete quota no-secrets");
    lab.await_running_writer();
    assert_eq!(
        of_run("secrets")[0]["metadata"]["ownerReferences"][0]["uid"],
        of_run("pvc")[0]["metadata"]["uid"]
    );
    lab.sh("kubectl delete cmodel keyed; kubectl delete secret held");
    lab.await_no_run("h100", &["node1"]);
}

#[test]
fn a_node_lost_mid_job_leaves_no_orphan_and_the_job_runs_elsewhere() {
    let lab = turn();
    lab.group("moves", &["node2"], json!({}));
    lab.writer(
        "slow",
        "touch half; until [ -e /tmp/go ]; do sleep 0.1; done; mv half whole",
        json!({ "attempts": 1 }),
    );
    lab.written("moves", "slow", "moves");
    assert_eq!(lab.await_running_writer()["spec"]["nodeName"], "node2");
    lab.label("node3", "moves");
    lab.await_nodes("cng moves", 2, 2);

    lab.lab(&["stop", "node2"]);
    let second = eventually_some("it runs elsewhere", || {
        Some(lab.await_running_writer()).filter(|it| it["spec"]["nodeName"] != "node2")
    });
    lab.sh(&format!(
        "kubectl -n modelcache-init exec {} -- touch /tmp/go || true",
        text(&second["metadata"]["name"])
    ));
    lab.await_condition("cmodel moves", "Ready=True/Cached");
    lab.await_no_run("moves", &["node3"]);

    lab.lab(&["start", "node2"]);
    lab.await_nodes("cmodel moves", 2, 2);
    assert_eq!(files_in(&current("node2", "moves", "moves")), ["whole"]);
    lab.await_no_run("moves", &["node2"]);
}

#[test]
fn a_writer_goes_on_while_its_models_rollout_cannot_be_read() {
    let lab = turn();
    lab.writer(
        "patient",
        "echo early > w; until [ -e /tmp/go ]; do sleep 0.1; done",
        json!({}),
    );
    lab.written("paused", "patient", "h100");
    let name = text(&lab.await_running_writer()["metadata"]["name"]).to_owned();
    lab.await_condition("cmodel paused", "Ready=False/Writing");
    let store = |rollout: &str| {
        lab.patch(
            "cmodel paused --subresource status",
            json!({ "status": { "rollout": rollout } }),
        )
    };
    lab.scale(0);
    let whole = text(&lab.get("cmodel paused")["status"]["rollout"]).to_owned();
    store(&whole.replace("\"stage\":\"", "\"stage\":\"Later"));
    lab.scale(2);
    lab.await_condition("cmodel paused", "Stalled=True/RolloutUnreadable");
    lab.await_condition("cnode node1", "Ready=True/Connected");
    lab.await_renewals(3);

    store(&whole);
    assert_eq!(lab.await_running_writer()["metadata"]["name"], name);
    lab.sh(&format!(
        "kubectl -n modelcache-init exec {name} -- touch /tmp/go || true"
    ));
    lab.await_condition("cmodel paused", "Ready=True/Cached");
    assert_eq!(
        std::fs::read(current("node1", "h100", "paused").join("w")).unwrap(),
        b"early\n"
    );
}
