//! Exports, imports, and the caches that nodes had before, on a cluster.

use std::fs;

use super::{lab::*, pod::Pod, sources::site};
use crate::harness::*;

const FIND_BY_HUB_NAME: &str = r#"
    cd "$(python -c "import huggingface_hub as hub; print(hub.snapshot_download('$NAME'))")"
    pwd; sha256sum model.safetensors"#;

#[test]
fn an_export_makes_the_same_manifests_ready_with_no_origin_and_pods_find_hub_names() {
    let lab = turn();
    let model = lab.cache("carried", 3 * MIB + 203, &["h100"]);
    lab.await_condition("cmodel carried", "Ready=True/Cached");
    let daemon = lab.daemon_pod("node1");
    lab.sh(&documented("export from a node")
        .replace("DAEMON_POD", text(&daemon["metadata"]["name"]))
        .replace("qwen3", "carried")
        .replace("team-a", "default"));
    lab.sh("kubectl delete cmodel carried");
    lab.sandbox.origin.set_down(true);

    lab.group("gapped", &["node2"], json!({}));
    lab.namespace("outsider");
    let spec = json!({ "source": "hf://lab/carried", "nodeGroups": ["gapped"] });
    for namespace in ["default", "outsider"] {
        lab.cache_in(namespace, "carried", spec.clone());
    }
    lab.await_condition("cng gapped", "Ready=True/Running");
    let mut damaged = fs::read(lab.sandbox.path("carried.tar")).unwrap();
    damaged[2 * MIB] ^= 1;
    lab.sandbox.write("damaged.tar", damaged);
    lab.plugin("import damaged.tar")
        .fails(1, &["does not have the SHA-256"]);
    lab.plugin("import carried.tar").succeeds();
    lab.await_condition("cmodel carried", "Ready=True/Cached");
    assert_eq!(lab.get("cmodel carried")["status"]["commit"], model.commit);

    let minio = site(&lab).minio(&[]);
    let mirrored = Content::noise(204, MIB);
    minio.upload(&[("m/model.safetensors", &mirrored)]);
    let keys: String = minio
        .access()
        .iter()
        .map(|(name, value)| format!(" --from-literal {name}={value}"))
        .collect();
    lab.sh(&format!("kubectl create secret generic mirror{keys}"));
    let _forget = lab.afterwards("kubectl delete secret mirror");
    let spec = json!({
        "source": minio.uri("m"),
        "nodeGroups": ["gapped"],
        "secretRef": { "name": "mirror" },
        "hubName": "acme/mirrored",
    });
    lab.try_resource("CachedModel", "mirrored", spec).succeeds();

    lab.create(
        Pod::new("server")
            .labelled("carried,mirrored")
            .with_tools(&lab),
    );
    lab.await_running("server");
    let find = |name: &str| {
        lab.exec("server", &format!("NAME={name}\n{FIND_BY_HUB_NAME}"))
            .succeeds()
            .stdout
    };
    assert_says(
        &find("lab/carried"),
        &[&model.commit, model.weights.sha256()],
    );
    assert_says(&find("acme/mirrored"), &[mirrored.sha256()]);
    lab.await_condition(
        "cmodel carried -n outsider",
        "Resolved=False/OriginUnavailable",
    );

    let shared =
        json!({ "source": "hf://lab/carried", "nodeGroups": ["gapped"], "namespaceSelector": {} });
    lab.try_resource("ClusterCachedModel", "base", shared)
        .succeeds();
    lab.plugin("import carried.tar -n _cluster").succeeds();
    lab.await_condition("ccmodel base", "Ready=True/Cached");
}

#[test]
fn an_export_arrives_through_a_registry_and_a_cache_folder_arrives_as_it_is() {
    let lab = turn();
    let model = lab.sandbox.model("lab/shipped", 2 * MIB + 209);
    let export = "modelcache export lab/shipped --cache-dir carrier --to shipped.tar -o json";
    let exported = lab.try_sh(export).succeeds().json();
    lab.sandbox.origin.set_down(true);

    let registry = site(&lab).registry(json!({}));
    let source = registry.uri("team/shipped:1");
    lab.sh(&format!(
        "oras cp -r --from-oci-layout shipped.tar:{} --to-plain-http {}
         kubectl create secret generic plain --from-literal OCI_PLAIN_HTTP=true",
        text(&exported["models"][0]["name"]),
        source.trim_start_matches("oci://")
    ));
    let _forget = lab.afterwards("kubectl delete secret plain");
    let spec =
        json!({ "source": source, "nodeGroups": ["h100"], "secretRef": { "name": "plain" } });
    lab.try_resource("CachedModel", "copied", spec).succeeds();

    lab.plugin("import carrier --name carried --group h100")
        .succeeds();

    for name in ["copied", "carried"] {
        lab.await_condition(&format!("cmodel {name}"), "Ready=True/Cached");
        model.assert_in(current("node1", "h100", name));
    }
    assert_eq!(lab.get("cmodel carried")["status"]["commit"], model.commit);
}

/// Follows the manual's steps for `lab/<name>`, which node1 has in the folder `earlier`. Returns how
/// many bytes of the weights came from the origin.
fn adopt(lab: &Lab, name: &str, earlier: &str) -> u64 {
    let describe = || {
        let script = format!("find {earlier} -printf '%p %i %n %m %s %T@ %C@\\n' | sort");
        lab.spawn_on("node1", &script).finish().succeeds().stdout
    };
    let description = describe();
    let sent = lab.sandbox.origin.bytes_sent_of(WEIGHTS);

    let job = documented("adopt a cache")
        .replace("gpu-node-1", "node1")
        .replace("MODELCACHE_IMAGE", "lab.local/modelcache:1")
        .replace("Qwen/Qwen3-8B", &format!("lab/{name}"))
        .replace("https://huggingface.co", &lab.sandbox.origin.endpoint())
        .replace("/mnt/nvme/modelcache", "/srv/h100")
        .replace("/mnt/nvme/huggingface", earlier);
    lab.sandbox.write("adopt.yaml", job);
    lab.sh("kubectl apply -f adopt.yaml");
    let _delete = lab.afterwards("kubectl delete -f adopt.yaml");
    lab.sh("kubectl wait -f adopt.yaml --for condition=Complete --timeout 200s");

    let spec = json!({ "source": format!("hf://lab/{name}"), "nodeGroups": ["h100"] });
    lab.try_resource("CachedModel", name, spec).succeeds();
    lab.await_condition(&format!("cmodel {name}"), "Ready=True/Cached");
    lab.plugin("gc --pulled").succeeds();

    let pulled = on_disk("node1", "/srv/h100/models/_pulled");
    assert_eq!(files_in(&pulled), [""; 0]);
    assert_eq!(describe(), description);
    lab.sandbox.origin.bytes_sent_of(WEIGHTS) - sent
}

#[test]
fn a_node_adopts_the_hub_cache_or_the_folder_that_it_had_before() {
    let lab = turn();
    let download = |command: &str| {
        let script = format!("{command}; chmod -R a+rX /srv/earlier");
        lab.spawn_on("node1", &script).finish().succeeds();
    };

    let model = lab.sandbox.model("lab/adopted", 3 * MIB + 205);
    download("HF_HUB_CACHE=/srv/earlier/home/hub hf download lab/adopted");
    assert_eq!(adopt(&lab, "adopted", "/srv/earlier/home"), 0);
    model.assert_in(current("node1", "h100", "adopted"));

    let model = lab.sandbox.model("lab/plain", 3 * MIB + 211);
    download(
        "hf download lab/plain --local-dir /srv/earlier/plain
         cd /srv/earlier/plain; rm sub/config.json; sed -i s/2/3/ config.json",
    );
    assert_eq!(adopt(&lab, "plain", "/srv/earlier/plain"), 0);
    model.assert_in(current("node1", "h100", "plain"));
}
