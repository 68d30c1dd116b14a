//! A real model from huggingface.co, in a real pod.

use super::{lab::*, pod::Pod};
use crate::{harness::*, real_hub::*};

#[test]
fn a_pod_reads_a_real_model_as_hf_downloads_it() {
    let lab = turn();
    let outside = sandbox_at_real_hub();
    // A relay leads from the cluster to a proxy on this machine, because the cluster has no route
    // out.
    let own_proxy = outside.site().proxy();
    let proxy = outside
        .variables
        .get("HTTPS_PROXY")
        .unwrap_or(&own_proxy.url)
        .trim_end_matches('/');
    let (login, address) = proxy.split_at(proxy.rfind(['@', '/']).unwrap() + 1);
    let wire = Wire::on(listen_at_origin(8100));
    wire.lead_to(Some(address));
    let authorities = outside
        .variables
        .get("SSL_CERT_FILE")
        .map(|file| format!("--set-file extraCAs.pem={file}"));
    let usual = lab.afterwards("helm rollback modelcache -n modelcache --wait");
    lab.helm_install(&format!(
        "--set hub.endpoint= --set proxy.https={login}{} {}",
        wire.address,
        authorities.unwrap_or_default()
    ));

    lab.group("real", &["node2"], json!({}));
    let spec =
        json!({ "source": format!("hf://{MODEL}"), "exclude": SPARE, "nodeGroups": ["real"] });
    lab.try_resource("CachedModel", "minilm", spec).succeeds();
    lab.create(Pod::new("reader").labelled("minilm"));
    lab.await_running("reader");

    let reference = download_with_hf(
        &outside,
        text(&lab.get("cmodel minilm")["status"]["commit"]),
    );
    let digests = |folder: &str| {
        format!("cd {folder}; find . -type f ! -path './.cache/*' | sort | xargs sha256sum")
    };
    let expected = outside
        .spawn_program("sh", &["-c", &digests(&reference)])
        .finish()
        .succeeds()
        .stdout;
    assert_says(&expected, &["model.safetensors"]);
    assert_eq!(
        lab.exec("reader", &digests("/mnt/models/minilm"))
            .succeeds()
            .stdout,
        expected
    );

    drop(usual);
    lab.await_replicas(2);
    eventually("the daemon is as it was", || {
        !lab.daemon_pod("node1").to_string().contains("HTTPS_PROXY")
    });
    lab.await_condition("cng h100", "Ready=True/Running");
}
