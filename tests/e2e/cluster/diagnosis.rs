//! `why`, `doctor`, statuses and metrics, for pods that wait or cannot start.

use std::{fs, os::unix::fs::PermissionsExt};

use super::{lab::*, pod::Pod};
use crate::harness::*;

/// Waits until `why` gives a cause with these words, and returns its result.
#[track_caller]
fn await_why(lab: &Lab, pod: &str, cause: &str) -> String {
    eventually_some(&format!("why says {cause}"), || {
        let ran = lab.plugin(&format!("why pod/{pod} -o json"));
        let explained = &ran.json()["models"][0];
        assert_ne!(explained["result"], "Hit");
        text(&explained["cause"])
            .contains(cause)
            .then(|| text(&explained["result"]).into())
    })
}

#[test]
fn a_pod_that_cannot_start_on_a_warm_node_is_never_a_hit() {
    let lab = turn();
    let model = lab.cache("warm", MIB + 200, &["h100"]);
    lab.await_condition("cmodel warm", "Ready=True/Cached");
    let mut pod = Pod::new("no-image").labelled("warm");
    pod.0["spec"]["containers"][0]["image"] = json!("lab.local/absent:1");
    pod.0["spec"]["containers"][0]["imagePullPolicy"] = json!("Never");
    lab.create(pod);
    assert_eq!(
        await_why(&lab, "no-image", "app waits with ErrImageNeverPull"),
        "Blocked"
    );

    let folder = current("node1", "h100", "warm").canonicalize().unwrap();
    let set_mode = |mode| fs::set_permissions(&folder, fs::Permissions::from_mode(mode)).unwrap();
    set_mode(0o700);
    lab.create(Pod::new("denied").labelled("warm"));
    assert_eq!(await_why(&lab, "denied", "Permission denied"), "Blocked");
    eventually("doctor fails", || {
        let printed = lab.plugin("doctor | grep -w pods").stdout;
        printed.contains("Failed") && printed.contains("default/denied waits")
    });
    set_mode(0o755);
    lab.assert_reads("denied", "/mnt/models/warm", &model);
}

fn metric(lab: &Lab, series: &str) -> f64 {
    let page = lab.leaders_metrics();
    page.lines()
        .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
        .unwrap_or(0.0)
}

#[test]
fn a_wait_has_its_cause_its_slowest_node_and_its_metrics() {
    const MOUNT: &str = "/mnt/models/slow";
    let lab = turn();
    let waits = |result| {
        metric(
            &lab,
            &format!("modelcache_pod_wait_seconds_count{{result=\"{result}\"}}"),
        )
    };
    let before = ["hit", "miss"].map(waits);
    lab.group(
        "tight",
        &["node2"],
        json!({ "storage": { "limit": "1Mi" }, "bandwidth": { "origin": "1M" } }),
    );
    let model = lab.cache("slow", 12 * MIB, &["tight"]);
    lab.create(Pod::new("waiting").labelled("slow"));
    let remedy = "raise nodeGroups.tight.storage.limit";
    assert_eq!(await_why(&lab, "waiting", remedy), "Miss");
    let checks = lab.plugin("doctor --node node2").fails(1, &[]).stdout;
    let disk = checks
        .lines()
        .find(|line| line.contains(" disk ") && line.contains("Failed"))
        .unwrap();
    assert_says(disk, &["the limit of /srv/tight", remedy]);
    assert_says(&checks, &["default/slow has NoSpace"]);

    lab.patch(
        "cng tight",
        json!({ "spec": { "storage": { "limit": null } } }),
    );
    let status = eventually_some("the status has a rate", || {
        Some(lab.get("cmodel slow")["status"].clone())
            .filter(|status| status["slowest"]["secondsLeft"].is_u64())
    });
    assert_eq!(status["slowest"]["node"], "node2");
    assert_says(
        text(&status["display"]["message"]),
        &["the slowest is node2, at ", " left"],
    );

    lab.assert_reads("waiting", MOUNT, &model);
    lab.create(
        Pod::new("prompt")
            .labelled("slow")
            .with_collections("unawaited"),
    );
    eventually("each pod is counted once", || {
        ["hit", "miss"].map(waits) == before.map(|count| count + 1.0)
    });
    let bytes = metric(&lab, "modelcache_namespace_bytes{namespace=\"default\"}");
    assert_eq!(lab.get("cmodel slow")["status"]["sizeBytes"], bytes as u64);
}

#[test]
fn the_servers_image_is_asked_for_while_the_weights_still_arrive() {
    let lab = turn();
    let model = lab.sandbox.model("lab/cold", 3 * MIB + 201);
    let hold = lab.sandbox.origin.hold(WEIGHTS, MIB as u64);
    lab.try_resource(
        "CachedModel",
        "cold",
        json!({ "source": "lab/cold", "nodeGroups": ["h100"] }),
    )
    .succeeds();
    for (name, prepull) in [("overlapping", "true"), ("in-turn", "false")] {
        let mut pod = Pod::new(name).labelled("cold");
        pod.0["metadata"]["annotations"]["modelcache.dev/prepull"] = json!(prepull);
        lab.create(pod);
        eventually("it waits for the model", || {
            lab.log(name, "modelcache-wait")
                .contains("waiting for cold")
        });
    }
    let has_image = |pod: &str| {
        lab.sh(&format!("kubectl events --for pod/{pod}"))
            .contains("lab.local/busybox:1")
    };
    eventually("the kubelet has seen to the image", || {
        has_image("overlapping")
    });
    assert!(!has_image("in-turn"));
    drop(hold);
    lab.assert_reads("overlapping", "/mnt/models/cold", &model);
}
