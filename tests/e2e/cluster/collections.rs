//! Collections, as running pods see them.

use std::fs;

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
    assert_eq!(found["claimName"], "collection-adapters.h100");
    assert!(
        found["subPath"].as_str().is_none_or(str::is_empty),
        "{found}"
    );
    assert_says(
        &lab.plugin("why pod/server").succeeds().stdout,
        &["the collection is mounted"],
    );
    lab.try_sh(r#"kubectl patch cmodel sql --type merge -p '{"spec": {"copies": 1}}'"#)
        .fails(1, &["drop copies"]);
    lab.cache("collection-taken", 206, &["h100"]);
    lab.try_out(Pod::new("misled").with_collections("taken"))
        .fails(1, &["rename one of them"]);
    lab.sh("kubectl delete cmodel collection-taken");

    let not_given_over = "set -e; mkdir /srv/moved; cp -a /srv/h100/{format,views} /srv/moved
        modelcache prepare /srv/moved --uid 4321
        find /srv/moved/views ! -uid 4321; rm -r /srv/moved";
    let found = lab.spawn_on("node1", not_given_over).finish().succeeds();
    assert_eq!(found.stdout, "");

    lab.try_out(Pod::new("direct").labelled("sql"))
        .fails(1, &["modelcache.dev/collections"]);

    lab.sh("kubectl delete cmodel sql");
    await_log("none\n1 1\n2 2\nnone\n");
    lab.sh("kubectl delete pod server");
    eventually("the claim has gone with the last user", || {
        claims(&lab).is_empty()
    });
    let folder = on_disk("node1", "/srv/h100/views/collections/default/adapters");
    eventually("and so have the files", || files_in(&folder).is_empty());
}

#[test]
fn a_pod_with_only_a_collection_gets_a_group_that_has_a_member() {
    let lab = turn();
    lab.group("lora", &["node2"], json!({}));
    let url = lab.sandbox.origin.put("chat.json", &Content::new("{}"));
    let spec = json!({ "source": url, "nodeGroups": ["lora"], "collection": "chats" });
    lab.try_resource("CachedModel", "chat", spec).succeeds();
    lab.await_condition("cmodel chat", "Ready=True/Cached");
    eventually("it has its claim", || {
        !lab.get("pvc collection-chats.lora").is_null()
    });

    let pod = Pod::new("server").with_collections("chats");
    assert_says(
        &lab.try_out(pod).succeeds().stdout,
        &["collection-chats.lora"],
    );
}

#[test]
fn a_member_with_the_name_of_its_collections_claims_says_so_until_it_goes() {
    let lab = turn();
    let url = lab.sandbox.origin.put("own.json", &Content::new("{}"));
    let spec = json!({ "source": url, "nodeGroups": ["h100"], "collection": "own" });
    for name in ["collection-own", "other"] {
        lab.try_resource("CachedModel", name, spec.clone())
            .succeeds();
        eventually("it names the cause", || {
            let status = lab.get(&format!("cmodel {name}"))["status"].to_string();
            status.contains("rename one of them")
        });
    }

    lab.sh("kubectl delete cmodel collection-own");
    eventually("the other member has the claim", || {
        lab.get("cmodel other")["status"]["claims"] == json!(["collection-own.h100"])
    });
}

#[test]
fn a_new_namespace_of_the_same_name_inherits_no_member() {
    let lab = turn();
    lab.namespace("heir");
    push(&lab, "sql", 1, "-n heir");
    let folder = on_disk("node1", "/srv/h100/views/collections/heir");
    eventually("it shows", || folder.join("adapters/sql").exists());
    let mut pod = Pod::new("server").with_collections("adapters");
    pod.0["metadata"]["namespace"] = json!("heir");
    lab.create(pod);
    lab.sh("kubectl -n heir wait pod server --for condition=Ready --timeout 100s");
    lab.sh("kubectl -n heir delete cmodel sql");
    eventually("it is hidden", || !folder.join("adapters/sql").exists());
    assert_eq!(files_in(&folder.join("adapters")).len(), 2);

    // A daemon that was down while the namespace was made anew finds this.
    fs::write(folder.join(".adapters.tenant"), r#""an earlier UID""#).unwrap();
    push(&lab, "wakes-the-daemon", 1, "");
    eventually("the files have gone", || {
        files_in(&folder.join("adapters")).is_empty()
    });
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
    let items = Vec::from_iter((0..1000).map(member));
    let members = json!({ "apiVersion": "v1", "kind": "List", "items": items });
    lab.sandbox.write("members.json", members.to_string());
    lab.sh("kubectl create -f members.json");
    // The API server ends a request after a minute, which a busy machine needs for fewer than all.
    let _delete = lab.afterwards(
        "models=/apis/modelcache.dev/v1alpha1/namespaces/default/cachedmodels
         for _ in 1 2 3 4; do kubectl delete --raw $models && exit; done; exit 1",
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
