//! Metrics, logs, alerts and the dashboard.

use crate::harness::*;

const MANUAL: &str = include_str!("../../docs/operations.md");

#[test]
fn metrics_count_what_happened_and_all_that_is_charted_or_documented_exists() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_LOG_FORMAT", "json");
    sandbox.model("o/m", MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--limit", "2Mi"]);
    control_plane.cache("m", 1);
    sandbox.model("o/large", 3 * MIB);
    control_plane.assign("large", "o/large", "default");
    control_plane.await_condition("large", "Stalled=True/NoSpace");
    ["m", "m", "absent", "large"]
        .iter()
        .for_each(|name| drop(daemon.lookup(json!({ "name": name }))));
    for (series, value) in [
        ("modelcache_hits_total", 2),
        (r#"modelcache_misses_total{reason="NotAssigned"}"#, 1),
        (r#"modelcache_misses_total{reason="NoSpace"}"#, 1),
        (
            r#"modelcache_time_to_ready_seconds_count{awaited="false"}"#,
            1,
        ),
        (r#"modelcache_space_bytes{kind="cached"}"#, MIB as u64 + 13),
        (r#"modelcache_copies{state="Failed"}"#, 1),
    ] {
        assert_eq!(daemon.metric(series), value, "{series}");
    }
    assert_eq!(
        control_plane
            .metric(r#"modelcache_model_conditions{condition="Stalled",reason="NoSpace"}"#),
        1
    );

    let pages = daemon.page("/metrics") + &control_plane.page("/metrics");
    let names = |text: &str| {
        let words = text
            .split(|c: char| !c.is_ascii_lowercase() && c != '_')
            .filter(|word| word.starts_with("modelcache_"));
        words
            .map(|word| {
                ["_total", "_bucket", "_count", "_sum"]
                    .iter()
                    .fold(word, |it, end| it.trim_end_matches(end))
                    .to_owned()
            })
            .collect::<std::collections::BTreeSet<_>>()
    };
    let [alerts, dashboard] = ["alerts.yaml", "dashboard.json"]
        .map(|it| std::fs::read_to_string(format!("{CHART}/files/{it}")).unwrap());
    assert!(
        names(&(alerts + &dashboard))
            .difference(&names(&pages))
            .all(|it| it == "modelcache_deleted_objects")
    );
    assert_eq!(
        names(MANUAL),
        names(&(pages + " modelcache_deleted_objects"))
    );

    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].clone();
    let queries = panels
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = queries
        .enumerate()
        .map(|(index, it)| json!({ "record": format!("r{index}"), "expr": it["expr"] }))
        .collect();
    let rules = sandbox.write(
        "rules.json",
        json!({ "groups": [{ "name": "panels", "rules": rules }] }).to_string(),
    );
    sandbox
        .spawn_program("promtool", &["check", "rules", &rules])
        .finish()
        .succeeds();

    let lines: Vec<Value> = daemon
        .process
        .stderr()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let failure = lines.iter().find(|line| line["level"] == "ERROR").unwrap();
    assert_eq!(
        (text(&failure["model"]), text(&failure["reason"])),
        ("default/large", "NoSpace")
    );
}

#[test]
fn alerts_are_quiet_during_a_slow_start_and_fire_on_lasting_faults() {
    let sandbox = Sandbox::new();
    let cases = format!("{CHART}/../../tests/e2e/alerts.yaml");
    sandbox
        .spawn_program("promtool", &["test", "rules", &cases])
        .finish()
        .succeeds();
    let all = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.release=mine";
    let rendered = sandbox
        .spawn_program(
            "helm",
            &[
                "template",
                CHART,
                "--set",
                all,
                "-s",
                "templates/monitoring.yaml",
            ],
        )
        .finish()
        .succeeds();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered.stdout).unwrap();
    let of_kind = |kind: &str| objects.iter().find(|it| it["kind"] == kind).unwrap();
    assert!(
        objects.len() == 3
            && objects
                .iter()
                .all(|it| it["metadata"]["labels"]["release"] == "mine")
    );
    sandbox
        .spawn_program(
            "promtool",
            &[
                "check",
                "rules",
                &sandbox.write("rules.json", of_kind("PrometheusRule")["spec"].to_string()),
            ],
        )
        .finish()
        .succeeds();
    assert_eq!(
        of_kind("ConfigMap")["metadata"]["labels"]["grafana_dashboard"],
        "1"
    );
}

/// The reasons that the control plane's code gives to conditions by name. Each is the first
/// argument of one of two functions.
fn reasons_of_conditions() -> Vec<String> {
    let source = std::path::Path::new(CHART).join("../../controlplane/src");
    let mut reasons = Vec::new();
    for file in files_in(&source) {
        let code = std::fs::read_to_string(source.join(file)).unwrap();
        for arguments in ["Cause::new(", "wait_for("]
            .into_iter()
            .flat_map(|call| code.split(call).skip(1))
        {
            if let Some(literal) = arguments.trim_start().strip_prefix('"') {
                reasons.push(literal.split('"').next().unwrap().to_owned());
            }
        }
    }
    reasons
}

#[test]
fn the_manual_covers_every_reason() {
    let mut reasons = reasons_of_conditions();
    // These are of a model, a group, a teardown and a node. So a renamed function is noticed.
    for sample in ["Cached", "Provisioning", "ClosingClaims", "DaemonMissing"] {
        assert!(
            reasons.iter().any(|reason| reason == sample),
            "{sample} was not found in the code"
        );
    }
    assert!(reasons.len() > 20);

    reasons.extend(
        modelcache_manifest::Reason::ALL
            .iter()
            .map(|reason| reason.as_str().to_owned()),
    );
    reasons.extend(modelcache_manifest::WarningReason::ALL.map(|reason| reason.to_string()));
    reasons.retain(|reason| !MANUAL.contains(&format!("`{reason}`")));
    assert_eq!(reasons, [""; 0]);
}
