//! Collections, as running pods see them.

use super::{lab::*, pod::Pod};
use crate::harness::*;

const FOLDER: &str = "/mnt/models/adapters";

fn push(lab: &Lab, name: &str, version: u32, more: &str) {
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        lab.sandbox
            .write(&format!("{name}/{file}"), format!("{version}\n"));
    }
    lab.plugin(&format!(
        "push {name} --name {name} --group h100 --collection adapters {more}"
    ))
    .succeeds();
}

fn claims(lab: &Lab) -> String {
    lab.sh("kubectl get pvc -l modelcache.dev/group=h100 -o name")
}

#[test]
fn a_running_pod_sees_its_namespaces_adapters_appear_change_and_go() {
    let lab = turn();
    lab.namespace("neighbour");
    let mut pod = Pod::new("server").with_collections("adapters");
    // The server logs each state of the adapter that it sees. It enters the folder first.
    pod.0["spec"]["containers"][0]["command"][2] = json!(format!(
        "while :; do now=$(cd -P {FOLDER}/sql 2>/dev/null && cat * 2>&1 | xargs || echo none)
           [ \"$now\" = \"$last\" ] || echo \"$now\"; last=$now; sleep 0.01; done"
    ));
    assert_says(&lab.create(pod), &["its folder starts empty"]);
    let await_log = |states: &str| {
        eventually("the pod has seen it", || {
            let log = lab.log("server", "app");
            assert!(states.starts_with(&log), "{log}");
            log == states
        })
    };
    await_log("none\n");

    push(&lab, "foreign", 9, "-n neighbour");
    push(&lab, "sql", 1, "");
    await_log("none\n1 1\n");
    push(&lab, "sql", 2, "");
    await_log("none\n1 1\n2 2\n");
    let listed = lab.exec(
        "server",
        &format!("cd {FOLDER}; ! touch new; ! rm sql; ls; ls .revisions | wc -l"),
    );
    assert_eq!(listed.succeeds().stdout, "sql\n2\n");
    let found = lab.lookup("node1", "sql");
    assert_eq!(
        (text(&found["claimName"]), text(&found["subPath"])),
        ("collection-adapters.h100", "sql")
    );
    lab.try_out(Pod::new("direct").labelled("sql"))
        .fails(1, &["modelcache.dev/collections"]);

    lab.sh("kubectl delete cmodel sql");
    await_log("none\n1 1\n2 2\nnone\n");
    lab.sh("kubectl delete pod server");
    eventually("the claim has gone with the last user", || {
        claims(&lab).is_empty()
    });
    let folder = on_disk("node1", "/srv/h100/views/collections/default");
    eventually("and so have the files", || files_in(&folder).is_empty());
}

#[test]
fn a_thousand_members_make_one_claim() {
    let lab = turn();
    let url = lab.sandbox.origin.put("adapter.json", &Content::new("{}"));
    let member = |index: u32| {
        json!({
            "apiVersion": "modelcache.dev/v1alpha1",
            "kind": "CachedModel",
            "metadata": { "name": format!("adapter-{index}") },
            "spec": { "source": url, "nodeGroups": ["h100"], "collection": "adapters" },
        })
    };
    let members = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..1000).map(member)) });
    lab.sandbox.write("members.json", members.to_string());
    lab.sh("kubectl create -f members.json");
    let _delete = lab.afterwards(
        "kubectl delete --raw /apis/modelcache.dev/v1alpha1/namespaces/default/cachedmodels",
    );

    lab.create(Pod::new("server").with_collections("adapters"));
    lab.await_running("server");
    eventually("the pod sees them all", || {
        lab.exec("server", &format!("ls {FOLDER}/*/adapter.json | wc -l"))
            .stdout
            == "1000\n"
    });
    assert_eq!(
        claims(&lab),
        "persistentvolumeclaim/collection-adapters.h100"
    );
    eventually("a member names it", || {
        lab.get("cmodel adapter-999")["status"]["claims"] == json!(["collection-adapters.h100"])
    });
}
