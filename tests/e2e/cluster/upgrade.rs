//! From the latest release to this build and back, under running pods.

use super::{lab::*, pod::Pod};
use crate::harness::*;

const OLD: &str = "lab.local/modelcache:released";
const NEW: &str = "lab.local/modelcache:1";

/// A script that removes all of an install, except for the files on the nodes.
const UNINSTALL: &str = "kubectl delete pods,cachedmodels --all
    helm uninstall modelcache -n modelcache --wait --timeout 200s
    kubectl wait --for delete namespace/modelcache-init --timeout 200s";

struct Running<'a> {
    lab: &'a Lab,
    /// Each model's name, revision and files. A pod of the same name reads it.
    models: Vec<(String, String, Model)>,
}

impl Running<'_> {
    /// Adds a private model and a pod that reads it, and then moves the model's branch on.
    fn add(&mut self, name: &str) {
        let lab = self.lab;
        let repo = format!("lab/{name}");
        let model = lab.sandbox.model(&repo, 3 * MIB + 100 + self.models.len());
        lab.sandbox.origin.restrict(
            &repo,
            Access::Private {
                token: "upgrader".into(),
            },
        );
        let spec = json!({
            "source": repo,
            "nodeGroups": ["h100", "pinned"],
            "secretRef": { "name": "upgrader" },
        });
        lab.try_resource("CachedModel", name, spec).succeeds();
        lab.await_nodes(&format!("cmodel {name}"), 2, 2);
        let mut pod = Pod::new(name).labelled(name);
        pod.0["metadata"]["annotations"]["modelcache.dev/group"] =
            json!(["h100", "pinned"][self.models.len() % 2]);
        eventually("the webhook answers", || {
            lab.try_apply(pod.0.clone()).code == Some(0)
        });
        lab.await_running(name);
        lab.sandbox.model(&repo, 99);
        self.models
            .push((name.into(), lab.revision(&format!("cmodel {name}")), model));
    }

    /// Makes a change, and checks that the daemons of node1 and node2 then have these images, and
    /// that no model or pod is disturbed.
    fn step(&self, images: [&str; 2], change: impl FnOnce()) {
        let lab = self.lab;
        let requests = self.lab.sandbox.origin.requests().len();
        change();
        lab.await_replicas(2);
        eventually("one of them leads", || {
            lab.items(REPLICAS)
                .iter()
                .any(|it| it["metadata"]["name"] == lab.leader())
        });
        for (node, image) in ["node1", "node2"].into_iter().zip(images) {
            eventually("the daemon has its image", || {
                let pod = lab.daemon_pod(node);
                pod["spec"]["containers"][0]["image"] == image
                    && pod["status"]["containerStatuses"][0]["ready"] == true
            });
        }
        eventually("both daemons answer it", || {
            lab.plugin("verify")
                .stdout
                .lines()
                .filter(|it| it.contains("Whole") && it.contains("mixed-"))
                .count()
                == 2 * self.models.len()
        });
        for (name, revision, model) in &self.models {
            lab.await_nodes(&format!("cmodel {name}"), 2, 2);
            assert_eq!(&lab.revision(&format!("cmodel {name}")), revision);
            lab.assert_reads(name, &format!("/mnt/models/{name}"), model);
            assert_eq!(
                lab.pod(name)["status"]["containerStatuses"][0]["restartCount"],
                0
            );
        }
        assert_eq!(lab.sandbox.origin.requests().len(), requests);
    }
}

#[test]
fn an_upgrade_and_a_rollback_fetch_nothing_change_no_revision_and_disturb_no_pod() {
    let lab = turn();
    lab.lab(&["image", OLD, &of_release("modelcache")]);
    let _usual = lab.afterwards(&format!(
        "kubectl delete cng pinned --wait=false; {UNINSTALL}
         kubectl delete cng pinned --ignore-not-found
         helm install modelcache {CHART} -n modelcache -f values.json --wait --timeout 200s"
    ));
    lab.sh(UNINSTALL);
    lab.sh(&format!(
        "kubectl delete customresourcedefinitions $(kubectl get customresourcedefinitions -o name \
             | grep -o '[a-z]*.modelcache.dev')
         kubectl create secret generic upgrader --from-literal HF_TOKEN=upgrader
         helm install modelcache {} -n modelcache -f values.json --set image.tag=released --wait \
             --timeout 200s",
        of_release("source/charts/modelcache")
    ));
    // This group keeps its daemon's image when the release changes.
    lab.group("pinned", &["node2"], json!({ "daemon": { "image": OLD } }));
    let mut running = Running {
        lab: &lab,
        models: Vec::new(),
    };
    running.add("mixed-old");
    lab.create(
        Pod::new("writer")
            .with_owners_user()
            .claiming("mixed-old.h100", "current"),
    );
    lab.await_running("writer");
    lab.exec("writer", "touch /model/new && rm /model/new")
        .succeeds();

    running.step([NEW, OLD], || drop(lab.helm_install("")));
    running.add("mixed-new");
    assert_writer_is_reported(&lab);

    running.step([NEW, NEW], || {
        lab.patch(
            "cng pinned",
            json!({ "spec": { "daemon": { "image": NEW } } }),
        )
    });
    running.step([OLD, NEW], || {
        drop(lab.sh("helm rollback modelcache 1 -n modelcache --wait --timeout 200s"))
    });
    running.add("mixed-back");

    // The released control plane passes this invalid subPath on to the daemons.
    lab.create(
        Pod::new("odd")
            .claiming("mixed-old.pinned", "first-x_y")
            .read_only(),
    );
    eventually("the new daemon skips it", || {
        lab.daemon_log("node2")
            .contains("skipping the link \"first-x_y\"")
    });
    lab.cache("after-odd", MIB + 99, &["pinned"]);
    lab.await_condition("cmodel after-odd", "Ready=True/Cached");
}

#[track_caller]
fn assert_writer_is_reported(lab: &Lab) {
    for what in ["cmodel mixed-old", "cng h100"] {
        assert_says(
            &lab.await_condition(what, "Degraded=True/WritableMount"),
            &["delete default/writer"],
        );
    }
    eventually("it has an event", || {
        lab.sh("kubectl events --for pod/writer")
            .contains("WritableMount")
    });
    assert_says(&lab.leaders_metrics(), &["modelcache_writable_mounts 1"]);
    assert_says(
        &lab.plugin("doctor").fails(1, &[]).stdout,
        &["delete default/writer"],
    );
    lab.sh("kubectl delete pod writer");
    lab.await_condition("cng h100", "Degraded=False/AsExpected");
}
