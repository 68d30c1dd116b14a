//! Nothing that one tenant writes stops another.

use super::{lab::*, pod::Pod};
use crate::harness::*;

#[test]
fn odd_sub_paths_specs_and_metadata_stop_no_other_model() {
    let lab = turn();
    lab.namespace("odd");
    let model = lab.sandbox.model("lab/odd", MIB + 95);
    let spec = || json!({ "source": "lab/odd", "nodeGroups": ["h100"] });
    lab.cache_in("odd", "m", spec());
    lab.await_condition("cmodel m -n odd", "Ready=True/Cached");

    let sub_paths = [
        "first-x_y".into(),
        "first-é".into(),
        format!("first-{}", "a".repeat(300)),
        "progress.txt".into(),
    ];
    for (index, sub_path) in sub_paths.iter().enumerate() {
        lab.create(
            Pod::new(&format!("odd/p{index}"))
                .claiming("m.h100", sub_path)
                .read_only(),
        );
    }
    let with = |field: &str, value: Value| {
        let mut spec = spec();
        spec[field] = value;
        spec
    };
    lab.cache_in("odd", "many-copies", with("copies", json!(1_u64 << 31)));
    lab.cache_in(
        "odd",
        "long-pattern",
        with("exclude", json!([format!("{}/", "a".repeat(1023))])),
    );

    let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(200), "}".repeat(200));
    let entry = |time: &str, fields: &str| {
        format!(
            "{{\"manager\": \"m\", \"operation\": \"Update\", \"apiVersion\": \"v1\", \
             \"time\": \"{time}\", \"fieldsType\": \"FieldsV1\", \"fieldsV1\": {fields}}}"
        )
    };
    let late = entry("9999-12-31T23:59:59Z", r#"{"f:metadata": {"f:name": {}}}"#);
    for (pod, entry) in [("p0", late), ("p1", entry("2026-01-01T00:00:00Z", &deep))] {
        lab.sh(&format!(
            "kubectl -n odd patch pod {pod} --type merge \
             --patch '{{\"metadata\": {{\"managedFields\": [{entry}]}}}}'"
        ));
    }
    assert_says(
        &lab.sh("kubectl -n odd get pods -o yaml --show-managed-fields"),
        &["9999-12-31", "f:a:"],
    );

    // Restart the control plane. A new leader lists all these objects, whereas the old one has only
    // watched them change.
    lab.sh(&format!("kubectl delete {REPLICAS}"));
    let next = lab.cache("next", MIB + 96, &["h100"]);
    lab.create(
        Pod::new("neighbour")
            .claiming("next.h100", "current")
            .read_only(),
    );
    lab.create(
        Pod::new("odd/proper")
            .claiming("m.h100", "current")
            .read_only(),
    );
    lab.await_condition("cmodel next", "Ready=True/Cached");
    lab.assert_reads("neighbour", "/model", &next);
    lab.assert_reads("odd/proper", "/model", &model);

    lab.await_condition("cmodel many-copies -n odd", "Ready=True/Cached");
    lab.await_condition("cmodel long-pattern -n odd", "Stalled=True/InvalidSpec");
    for index in 0..sub_paths.len() {
        let events = format!("kubectl -n odd events --for pod/p{index}");
        eventually("the pod is told", || {
            lab.sh(&events).contains("UnknownSubPath")
        });
    }
    let entries = std::fs::read_dir(on_disk("node1", "/srv/h100/models/odd/m")).unwrap();
    assert!(
        entries
            .flatten()
            .all(|it| !it.file_name().to_string_lossy().starts_with("first-"))
    );
}
