//! Tests the metrics, the logs, the alerts and the dashboard, and that the manual describes them.

use std::{collections::BTreeSet, fs, path::Path};

use modelcache_manifest::{Reason, WarningReason};

use crate::harness::*;

const MANUAL: &str = include_str!("../../docs/operations.md");
/// The one metric that the servers of these tests do not export, since they run without Kubernetes.
const KUBERNETES_ONLY_METRIC: &str = "modelcache_deleted_objects";

/// Lists the metrics that a text mentions, without the suffixes of counters and histograms.
fn metric_names(text: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for word in text.split(|c: char| !c.is_ascii_lowercase() && c != '_') {
        if !word.starts_with("modelcache_") {
            continue;
        }
        let mut name = word;
        for suffix in ["_total", "_bucket", "_count", "_sum"] {
            name = name.trim_end_matches(suffix);
        }
        names.insert(name.to_owned());
    }
    names
}

fn chart_file(name: &str) -> String {
    fs::read_to_string(format!("{CHART}/files/{name}")).unwrap()
}

/// Checks a Prometheus rule file with promtool.
#[track_caller]
fn assert_rules_are_valid(sandbox: &Sandbox, rule_file: &Value) {
    let path = sandbox.write("rules.json", rule_file.to_string());
    sandbox
        .spawn_program("promtool", &["check", "rules", &path])
        .finish()
        .succeeds();
}

/// Returns a rule file with one recording rule for each query of the dashboard, so that promtool
/// can check the queries.
fn dashboard_queries_as_rules(dashboard: &str) -> Value {
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    let mut rules: Vec<Value> = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for query in panel["targets"].as_array().unwrap() {
            let name = format!("r{}", rules.len());
            rules.push(json!({ "record": name, "expr": query["expr"] }));
        }
    }
    json!({ "groups": [{ "name": "panels", "rules": rules }] })
}

#[test]
fn metrics_count_what_happened_and_all_that_is_charted_or_documented_exists() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_LOG_FORMAT", "json");
    sandbox.model("o/m", MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--limit", "2Mi"]);

    // One model is cached, and another does not fit.
    control_plane.cache("m", 1);
    sandbox.model("o/large", 3 * MIB);
    control_plane.assign("large", "o/large", "default");
    control_plane.await_condition("large", "Stalled=True/NoSpace");
    for name in ["m", "m", "absent", "large"] {
        daemon.lookup(json!({ "name": name }));
    }

    // The metrics count those events.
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
    let stalled = r#"modelcache_model_conditions{condition="Stalled",reason="NoSpace"}"#;
    assert_eq!(control_plane.metric(stalled), 1);

    // The alerts and the dashboard use only metrics that exist, and the manual lists exactly those.
    let pages = daemon.page("/metrics") + &control_plane.page("/metrics");
    let mut existing = metric_names(&pages);
    existing.insert(KUBERNETES_ONLY_METRIC.to_owned());
    let alerts = chart_file("alerts.yaml");
    let dashboard = chart_file("dashboard.json");
    let charted = metric_names(&(alerts + &dashboard));
    assert!(charted.is_subset(&existing));
    assert_eq!(metric_names(MANUAL), existing);
    assert_rules_are_valid(&sandbox, &dashboard_queries_as_rules(&dashboard));

    // Every log line is JSON, and the failure's line has the model and the reason as fields.
    let log = daemon.process.stderr();
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let failure = lines.iter().find(|line| line["level"] == "ERROR").unwrap();
    assert_eq!(text(&failure["model"]), "default/large");
    assert_eq!(text(&failure["reason"]), "NoSpace");
}

/// Renders the chart's monitoring objects with all of them enabled, and the label `release=mine`.
fn render_monitoring_objects(sandbox: &Sandbox) -> Vec<Value> {
    let values = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,\
                  monitoring.labels.release=mine";
    let template = "templates/monitoring.yaml";
    let args = ["template", CHART, "--set", values, "-s", template];
    let rendered = sandbox.spawn_program("helm", &args).finish().succeeds();
    serde_saphyr::from_multiple(&rendered.stdout).unwrap()
}

#[test]
fn alerts_are_quiet_during_a_slow_start_and_fire_on_lasting_faults() {
    let sandbox = Sandbox::new();
    let cases = format!("{CHART}/../../tests/e2e/alerts.yaml");
    sandbox
        .spawn_program("promtool", &["test", "rules", &cases])
        .finish()
        .succeeds();

    let objects = render_monitoring_objects(&sandbox);
    assert_eq!(objects.len(), 3);
    for object in &objects {
        assert_eq!(object["metadata"]["labels"]["release"], "mine");
    }

    let of_kind = |kind: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .unwrap()
    };
    assert_rules_are_valid(&sandbox, &of_kind("PrometheusRule")["spec"]);
    let dashboard = of_kind("ConfigMap");
    assert_eq!(dashboard["metadata"]["labels"]["grafana_dashboard"], "1");
}

/// Lists the reasons of conditions that the control plane's code has as string literals. Each is
/// the first argument of `Cause::new` or of `wait_for`.
fn condition_reasons_in_code() -> Vec<String> {
    let source = Path::new(CHART).join("../../controlplane/src");
    let mut reasons = Vec::new();
    for file in files_in(&source) {
        let code = fs::read_to_string(source.join(file)).unwrap();
        for call in ["Cause::new(", "wait_for("] {
            for arguments in code.split(call).skip(1) {
                if let Some(literal) = arguments.trim_start().strip_prefix('"') {
                    reasons.push(literal.split('"').next().unwrap().to_owned());
                }
            }
        }
    }
    reasons
}

#[test]
fn the_manual_covers_every_reason() {
    let mut reasons = condition_reasons_in_code();

    // The search would miss reasons if one of the two functions were renamed. To notice that, it
    // must find one reason each of a model, a group, a teardown and a node.
    for sample in ["Cached", "Provisioning", "ClosingClaims", "DaemonMissing"] {
        assert!(
            reasons.iter().any(|reason| reason == sample),
            "{sample} was not found in the code"
        );
    }
    assert!(reasons.len() > 20);

    reasons.extend(Reason::ALL.iter().map(|reason| reason.as_str().to_owned()));
    reasons.extend(WarningReason::ALL.map(|reason| reason.to_string()));
    let undocumented: Vec<String> = reasons
        .into_iter()
        .filter(|reason| !MANUAL.contains(&format!("`{reason}`")))
        .collect();
    assert_eq!(undocumented, [""; 0]);
}
