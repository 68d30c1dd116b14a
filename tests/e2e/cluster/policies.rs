//! ModelPolicies on a cluster, with real pods, a writer and the Hub endpoint.

use super::{lab::*, pod::Pod};
use crate::harness::*;

const VALIDATE: &str = "\
import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
sys.exit(JsonStrictValidator(SchemaVersion.V1_6).validate_str(open(sys.argv[1]).read()))";

impl Lab {
    /// Applies the policy `production` to the namespace `default`.
    fn policy(&self, mut spec: Value) {
        let labels = json!({ "kubernetes.io/metadata.name": "default" });
        spec["namespaceSelector"] = json!({ "matchLabels": labels });
        self.try_resource("ModelPolicy", "production", spec)
            .succeeds();
    }

    /// Returns a policy's list of the one signer that has this new key.
    fn signers(&self, key: &str) -> Value {
        json!([{ "name": key, "publicKey": self.sandbox.key(key, "P-256") }])
    }

    /// Publishes the folder of this name as `lab/<name>`.
    fn publish_signed(&self, name: &str, weight_bytes: usize, key: &str) -> Model {
        let mut model = self.sandbox.folder_with_model(name, weight_bytes);
        self.sandbox.sign(name, key, "");
        model.commit = self.sandbox.publish(name, &format!("lab/{name}"));
        model
    }

    #[track_caller]
    fn await_refusal(&self, pod: impl Fn() -> Pod) -> String {
        eventually_some("new pods are refused", || {
            let ran = self.try_out(pod());
            ran.stderr
                .contains("a ModelPolicy forbids")
                .then_some(ran.stderr)
        })
    }

    #[track_caller]
    fn await_admission(&self, pod: impl Fn() -> Pod) {
        eventually("new pods are admitted", || {
            self.try_out(pod()).code == Some(0)
        });
    }
}

fn claiming(claim: &str, sub_path: &str) -> Pod {
    Pod::new("late").claiming(claim, sub_path).read_only()
}

fn spec(name: &str) -> Value {
    let source = format!("hf://lab/{name}");
    json!({ "source": source, "exclude": ["model.sig"], "nodeGroups": ["h100"] })
}

#[test]
fn a_removed_key_stops_new_pods_names_the_running_ones_and_takes_nothing_from_them() {
    let lab = turn();
    let (old, new) = (lab.signers("old"), lab.signers("new"));
    let first = lab.publish_signed("signed", 2101, "old");
    lab.policy(json!({ "signers": old }));
    lab.await_condition("modelpolicy production", "Ready=True/Enforced");
    lab.try_resource("CachedModel", "signed", spec("signed"))
        .succeeds();
    lab.create(Pod::new("by-label").labelled("signed"));
    lab.create(
        Pod::new("by-claim")
            .claiming("signed.h100", "current")
            .read_only(),
    );
    lab.await_running("by-label");
    lab.await_running("by-claim");
    let revision = lab.revision("cmodel signed");
    assert_eq!(
        lab.get("cmodel signed")["status"]["signers"],
        json!(["old"])
    );
    assert_inventory_has(&lab, &first, &revision);

    lab.policy(json!({ "signers": new, "action": "Warn" }));
    lab.await_condition("cmodel signed", "PolicyViolated=True/UnknownSigner");
    lab.await_condition("cmodel signed", "Ready=True/Cached");
    lab.try_out(Pod::new("late").labelled("signed")).succeeds();
    lab.try_out(claiming("signed.h100", "current")).succeeds();

    lab.policy(json!({ "signers": new }));
    lab.await_condition("cmodel signed", "Stalled=True/UnknownSigner");
    let message = lab.await_condition("cmodel signed", "PolicyViolated=True/UnknownSigner");
    assert_says(&message, &[&revision, "default/by-claim, default/by-label"]);
    lab.await_refusal(|| Pod::new("late").labelled("signed"));
    lab.await_refusal(|| claiming("signed.h100", "current"));
    eventually("a lookup misses", || {
        lab.lookup("node1", "signed")["reason"] == "UnknownSigner"
    });
    let ran = lab.plugin("plan hf://lab/signed --namespace default");
    ran.fails(1, &["policy production", "no signer's key"]);
    lab.restart_container("by-claim");
    lab.assert_reads("by-claim", "/model", &first);

    // With a new revision, the folder has both, and only the new one may be mounted.
    let second = lab.publish_signed("signed", 2102, "new");
    let next = lab.refresh("signed");
    lab.await_revision("signed", &next);
    lab.await_admission(|| claiming("signed.h100", "current"));
    lab.create(Pod::new("successor").labelled("signed"));
    lab.await_running("successor");
    lab.assert_reads("successor", "/mnt/models/signed", &second);
    lab.await_refusal(|| Pod::new("late").labelled(&format!("signed@{revision}")));
    let assert_is_closed = || {
        for sub_path in [
            &revision,
            &format!("./{revision}/sub"),
            &first.commit,
            "",
            ".",
        ] {
            let ran = lab.try_out(claiming("signed.h100", sub_path));
            ran.fails(1, &["a ModelPolicy forbids", "of signed"]);
        }
    };
    assert_is_closed();
    let mut impostor = claiming("signed.h100", &next);
    let mut container = impostor.0["spec"]["containers"][0].clone();
    container["name"] = json!("modelcache-wait");
    container["volumeMounts"] = json!([{ "name": "model", "mountPath": "/model" }]);
    impostor.0["spec"]["initContainers"] = json!([container]);
    lab.try_out(impostor).fails(1, &["a ModelPolicy forbids"]);
    let listed = lab.plugin("inventory").succeeds().stdout;
    let violating = listed.lines().filter(|line| line.contains("UnknownSigner"));
    assert_eq!(violating.count(), 2, "{listed}");

    // Neither deleting the model nor losing the control plane opens it again.
    lab.sh("kubectl delete cmodel signed");
    lab.await_refusal(|| claiming("signed.h100", "current"));
    lab.scale(0);
    assert_is_closed();
    lab.assert_reads("by-label", "/mnt/models/signed", &first);
    lab.scale(2);
    lab.sh("kubectl delete modelpolicy production");
    lab.await_admission(|| claiming("signed.h100", &revision));
}

fn assert_inventory_has(lab: &Lab, model: &Model, revision: &str) {
    let inventory = lab
        .plugin("inventory --all-namespaces -o json")
        .succeeds()
        .json();
    let [used] = &inventory["revisions"].as_array().unwrap()[..] else {
        panic!("{inventory}");
    };
    assert_eq!(used["revision"], revision);
    assert_eq!(used["source"], "hf://lab/signed");
    assert_eq!(used["commit"], model.commit);
    assert_eq!(used["signers"], json!(["old"]));
    assert_eq!(used["files"][2]["sha256"], model.weights.sha256());
    assert_eq!(
        [&used["pods"][0]["name"], &used["pods"][1]["name"]],
        ["by-claim", "by-label"]
    );

    let ran = lab.plugin("inventory --cyclonedx").succeeds();
    let file = lab.sandbox.write("bom.json", &ran.stdout);
    let mut validator = lab
        .sandbox
        .spawn_program("cyclonedx-python", &["-c", VALIDATE, &file]);
    validator.finish().succeeds();
    let bom = ran.json();
    assert_says(
        &bom["components"][0].to_string(),
        &[&model.commit, model.weights.sha256(), "\"old\""],
    );
    assert_eq!(bom["dependencies"][0]["ref"], "pod/default/by-claim");
    assert_eq!(
        bom["dependencies"][0]["dependsOn"][0],
        bom["components"][0]["bom-ref"]
    );
}

#[test]
fn a_tenant_gets_around_no_policy_by_an_endpoint_a_writer_or_a_shared_model() {
    let lab = turn();
    lab.namespace("unbound");
    let code = Content::new("");
    lab.sandbox
        .model_beside("lab/coded", 2103, &[("code.py", &code)]);
    let mut shared = spec("coded");
    shared["namespaceSelector"] = json!({});
    lab.try_resource("ClusterCachedModel", "common", shared)
        .succeeds();
    let mut member = spec("coded");
    member["collection"] = json!("adapters");
    lab.try_resource("CachedModel", "member", member).succeeds();
    lab.create(Pod::new("server").with_collections("adapters"));
    lab.await_condition("clustercachedmodel common", "Ready=True/Cached");
    lab.await_condition("cmodel member", "Ready=True/Cached");
    lab.await_running("server");

    let broken = json!({ "signers": [{ "name": "root", "rootCertificate": "x" }] });
    lab.try_resource("ModelPolicy", "production", broken)
        .fails(1, &["and identity"]);
    lab.policy(json!({ "action": "Warn", "signers": [{ "name": "typo", "publicKey": "x" }] }));
    let message = lab.await_condition("modelpolicy production", "Stalled=True/InvalidSpec");
    assert_says(&message, &["the signer typo"]);
    lab.policy(json!({
        "allowedSources": ["hf://lab/*", "made-up://*", "writer://allowed"],
        "deniedFiles": ["*.py"],
    }));

    lab.await_refusal(|| Pod::new("late").labelled("common"));
    lab.try_out(Pod::new("unbound/late").labelled("common"))
        .succeeds();
    let message = lab.await_condition("cmodel member", "PolicyViolated=True/FileDenied");
    assert_says(&message, &["default/server"]);
    lab.await_refusal(|| Pod::new("late").with_collections("adapters"));
    lab.exec("server", "cat /mnt/models/adapters/member/code.py")
        .succeeds();
    lab.sh("kubectl delete cmodel member");
    lab.await_admission(|| Pod::new("late").with_collections("adapters"));

    let own_hub = origin_at(8094);
    own_hub.push("lab/trusted", "main", &[("a.json", &code)]);
    let endpoint = own_hub.endpoint();
    lab.sh(&format!(
        "kubectl create secret generic own-hub --from-literal HF_ENDPOINT={endpoint}"
    ));
    let mut redirected = spec("trusted");
    redirected["secretRef"] = json!({ "name": "own-hub" });
    lab.try_resource("CachedModel", "redirected", redirected)
        .succeeds();
    for writer in ["allowed", "other"] {
        lab.writer(writer, "echo >a.json; echo >code.py", json!({}));
        lab.written(writer, writer, "h100");
    }
    let message = lab.await_condition("cmodel redirected", "Stalled=True/SourceNotAllowed");
    assert_says(&message, &[&endpoint]);
    let message = lab.await_condition("cmodel other", "Stalled=True/SourceNotAllowed");
    assert_says(&message, &["writer://other"]);
    let message = lab.await_condition("cmodel allowed", "Stalled=True/FileDenied");
    assert_says(&message, &["code.py"]);
    assert!(!current("node1", "h100", "allowed").exists());

    let signers = lab.signers("vendor");
    lab.publish_signed("vendor", 2104, "vendor");
    lab.policy(json!({ "signers": signers }));
    let files = format!("{}/lab/vendor/resolve/main", lab.sandbox.origin.endpoint());
    let script = format!("wget {files}/config.json {files}/model.sig");
    lab.writer("allowed", &script, json!({}));
    lab.await_condition("cmodel allowed", "PolicyViolated=False/Compliant");
    assert_eq!(
        lab.get("cmodel allowed")["status"]["signers"],
        json!(["vendor"])
    );
}
