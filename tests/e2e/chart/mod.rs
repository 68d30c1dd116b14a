//! What can be checked of the chart with Helm alone, without a cluster.

mod network_policies;

use std::collections::BTreeSet;

use crate::harness::*;

const WEBHOOKS: [&str; 4] = [
    "modelcache",
    "modelcache-compile-cache",
    "modelcache-hub",
    "modelcache-read-only",
];

fn render(more: &[&str]) -> Ran {
    Sandbox::new()
        .spawn_program(
            "helm",
            &[
                &["template", "modelcache", CHART, "--namespace", "modelcache"],
                more,
            ]
            .concat(),
        )
        .finish()
}

#[test]
fn two_renderings_are_identical_and_a_group_has_only_what_was_given() {
    let values = [
        "--set-json",
        r#"nodeGroups={"a": {}, "b": {"nodeSelector": {}}}"#,
    ];
    let rendered = render(&values).succeeds().stdout;
    assert_eq!(render(&values).stdout, rendered);
    assert_eq!(rendered.matches("kind: CacheNodeGroup").count(), 2);
    assert!(!rendered.contains("managementState"));
    assert_says(
        &rendered,
        &["kind: PodDisruptionBudget", "nodeSelector: {}"],
    );
}

#[test]
fn a_typo_or_a_contradiction_fails_at_once() {
    for (value, cause) in [
        ("imge.tag=1", "imge"),
        ("daemon.resources.limit.cpu=1", "limit"),
        ("nodeGroups.a.storage.path=/x", "path"),
        (
            "nodeGroups.Not_A_Label.managementState=Managed",
            "Not_A_Label",
        ),
        ("nodeGroups.a.managementState=Paused", "Unmanaged"),
        (
            "nodeGroups.a.nodeSelector.x=y,nodeGroups.a.nodeAffinity.x=y",
            "both nodeSelector and nodeAffinity",
        ),
        ("daemon.podSecurityContext.fsgroup=1", "fsgroup"),
        ("nodeGroups.a=null", "write {}"),
        (
            "networkPolicy.enabled=true,networkPolicy.controlPlaneCallers[0].ipBlock.cidr=10.0.0.0/8",
            "networkPolicy.apiServer",
        ),
        ("webhook.port=443", "port"),
        ("hubEndpoint.limit=lots", "limit"),
        ("hubEndpoint.tokenGrace=0s", "tokenGrace"),
        ("webhook.resources.limit.cpu=1", "limit"),
        ("networkPolicy.origins[0].cidr=10.0.0.0/8", "cidr"),
        ("initNamespace.name=modelcache", "release's own namespace"),
    ] {
        render(&["--set", value]).fails(1, &[cause]);
    }
}

#[test]
fn the_openshift_values_name_no_user_or_group() {
    assert_says(&render(&[]).stdout, &["runAsUser: 65532"]);
    let rendered = render(&["--values", &format!("{CHART}/values-openshift.yaml")])
        .succeeds()
        .stdout;
    assert!(
        !rendered.contains("65532") && !rendered.contains(r#"fsGroup\":"#),
        "{rendered}"
    );
    assert_says(
        &rendered,
        &[
            r#"seLinuxOptions\":{\"level\":\"s0\"}"#,
            "kind: SecurityContextConstraints",
        ],
    );
}

#[test]
fn a_values_file_with_bare_keys_and_a_numeric_tag_renders_as_meant() {
    let sandbox = Sandbox::new();
    let values = "image:\n  tag: 20261225\nimagePullSecrets:\nnodeGroups:\nhub:\n\
        priorityClass: {create: false, name: mine}\n";
    let rendered = render(&["--values", &sandbox.write("values.yaml", values)])
        .succeeds()
        .stdout;
    assert_says(
        &rendered,
        &[
            "modelcache:20261225",
            r#"imagePullSecrets\":[]"#,
            r#"priorityClassName\":\"mine"#,
        ],
    );
}

/// The objects that the chart renders to.
struct Objects(Vec<Value>);

impl Objects {
    fn with(values: Value) -> Self {
        let sandbox = Sandbox::new();
        let file = sandbox.write("values.json", values.to_string());
        Self::parse(render(&["--values", &file]))
    }

    fn parse(ran: Ran) -> Self {
        Self(serde_saphyr::from_multiple(&ran.succeeds().stdout).unwrap())
    }

    fn of_kind(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|it| it["kind"] == kind).collect()
    }

    fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        let mut objects = self.of_kind(kind).into_iter();
        objects.find(|it| it["metadata"]["name"] == name)
    }

    #[track_caller]
    fn get(&self, kind: &str, name: &str) -> &Value {
        let Some(object) = self.find(kind, name) else {
            panic!("there is no {kind} {name}");
        };
        object
    }

    /// The template of the control plane's pods.
    fn control_plane(&self) -> &Value {
        &self.get("Deployment", "modelcache")["spec"]["template"]
    }

    fn policy(&self, name: &str) -> &Value {
        &self.get("NetworkPolicy", name)["spec"]
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

fn container(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]
}

/// The value of a variable of a pod, or an empty string if it has none.
fn variable<'a>(pod: &'a Value, name: &str) -> &'a str {
    let mut variables = items(&container(pod)["env"]).iter();
    let found = variables.find(|it| it["name"] == name);
    found.map(|it| text(&it["value"])).unwrap_or_default()
}

fn json_variable(pod: &Value, name: &str) -> Value {
    serde_json::from_str(variable(pod, name)).unwrap()
}

/// Whether a label selector, whose expressions all use `In`, matches the labels.
fn selects(selector: &Value, labels: &Value) -> bool {
    let mut pairs = selector["matchLabels"].as_object().unwrap().iter();
    let mut expressions = items(&selector["matchExpressions"]).iter();
    pairs.all(|(key, value)| labels[key] == *value)
        && expressions.all(|it| items(&it["values"]).contains(&labels[text(&it["key"])]))
}

fn labels_of(component: &str) -> Value {
    json!({ "app.kubernetes.io/name": "modelcache", "app.kubernetes.io/component": component })
}

#[test]
fn webhooks_reach_the_port_named_grpc_and_everyone_else_7071() {
    let objects = Objects::with(json!({ "monitoring": { "podMonitor": true } }));
    let pod = objects.control_plane();
    assert_eq!(variable(pod, "MODELCACHE_WEBHOOK_LISTEN"), ":10250");
    let container = container(pod);
    assert_eq!(
        container["ports"],
        json!([
            { "name": "grpc", "containerPort": 10250 },
            { "name": "api", "containerPort": 7071 },
        ])
    );
    assert_eq!(container["readinessProbe"]["httpGet"]["port"], 7071);
    assert_eq!(container["livenessProbe"]["tcpSocket"]["port"], 7071);
    assert_eq!(container["lifecycle"]["preStop"]["sleep"]["seconds"], 5);

    // The pods of 0.1.0 have both targets too, so an upgrade has no gap.
    assert_eq!(
        objects.get("Service", "modelcache")["spec"]["ports"],
        json!([
            { "name": "tls", "port": 7071, "targetPort": 7071 },
            { "name": "webhook", "port": 443, "targetPort": "grpc" },
        ])
    );
    for name in WEBHOOKS {
        let webhook = &objects.get("MutatingWebhookConfiguration", name)["webhooks"][0];
        assert_eq!(webhook["clientConfig"]["service"]["port"], 443);
    }

    let scraped = items(&objects.get("PodMonitor", "modelcache")["spec"]["podMetricsEndpoints"]);
    assert_eq!(scraped.len(), 1);
    assert_eq!(scraped[0]["port"], "grpc");
}

#[test]
fn the_values_of_the_first_release_give_one_port_and_the_upgrade_check() {
    let sandbox = Sandbox::new();
    sandbox.copy_chart_with_released_values("chart");
    let values = "networkPolicy.enabled=true,monitoring.alerts=true,controlPlane.hostNetwork=true";
    let args = ["template", "./chart", "--set", values];
    let objects = Objects::parse(sandbox.spawn_program("helm", &args).finish());

    let pod = objects.control_plane();
    assert_eq!(
        container(pod)["ports"],
        json!([{ "name": "grpc", "containerPort": 7071 }])
    );
    assert_eq!(variable(pod, "MODELCACHE_WEBHOOK_LISTEN"), "");
    assert_eq!(variable(pod, "MODELCACHE_CLUSTER_DOMAIN"), "cluster.local");
    assert!(objects.find("Job", "modelcache-await-daemons").is_some());
    let to_api_server = json!({ "ports": [{ "port": 443 }, { "port": 6443 }] });
    assert!(items(&objects.policy("modelcache-hooks")["egress"]).contains(&to_api_server));
}

#[test]
fn the_hosts_network_needs_another_port_and_no_spare_node() {
    render(&["--set", "controlPlane.hostNetwork=true"]).fails(1, &["webhook.port", "kubelet"]);
    assert!(Objects::with(json!({})).control_plane()["spec"]["hostNetwork"].is_null());

    let objects = Objects::with(json!({
        "controlPlane": { "hostNetwork": true },
        "webhook": { "port": 9443 },
        "networkPolicy": { "enabled": true },
    }));
    let pod = objects.control_plane();
    assert_eq!(pod["spec"]["hostNetwork"], true);
    assert_eq!(pod["spec"]["dnsPolicy"], "ClusterFirstWithHostNet");
    assert_eq!(variable(pod, "MODELCACHE_WEBHOOK_LISTEN"), ":9443");
    assert_eq!(
        objects.get("Deployment", "modelcache")["spec"]["strategy"]["rollingUpdate"],
        json!({ "maxSurge": 0, "maxUnavailable": 1 })
    );
    for job in objects.of_kind("Job") {
        assert!(job["spec"]["template"]["spec"]["hostNetwork"].is_null());
    }

    // No selector matches such pods, so the daemons' rule must have none.
    let to_any_host = json!({ "ports": [{ "port": 7071 }] });
    assert!(items(&objects.policy("modelcache-daemon")["egress"]).contains(&to_any_host));
}

#[test]
fn a_users_pod_metadata_wins_over_mesh_opt_outs_but_not_over_selectors() {
    let objects = Objects::with(json!({ "controlPlane": {
        "podLabels": {
            "team": "ml",
            "kuma.io/sidecar-injection": "enabled",
            "app.kubernetes.io/name": "mine",
            "app.kubernetes.io/component": "mine",
        },
        "podAnnotations": { "linkerd.io/inject": "ingress" },
    } }));
    let mut pods = vec![("control-plane", objects.control_plane())];
    for job in objects.of_kind("Job") {
        pods.push(("hook", &job["spec"]["template"]));
    }
    assert_eq!(pods.len(), 4);

    for (component, pod) in pods {
        let labels = json!({
            "app.kubernetes.io/name": "modelcache",
            "app.kubernetes.io/component": component,
            "team": "ml",
            "sidecar.istio.io/inject": "false",
            "istio.io/dataplane-mode": "none",
            "kuma.io/sidecar-injection": "enabled",
        });
        let mut annotations = json!({
            "sidecar.istio.io/inject": "false",
            "linkerd.io/inject": "ingress",
            "consul.hashicorp.com/connect-inject": "false",
        });
        if component == "hook" {
            annotations["karpenter.sh/do-not-disrupt"] = json!("true");
            annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = json!("false");
        }
        assert_eq!(pod["metadata"]["labels"], labels);
        assert_eq!(pod["metadata"]["annotations"], annotations);
    }
}

#[test]
fn our_istio_label_does_not_hide_a_users_annotation() {
    let key = "sidecar.istio.io/inject";
    let objects = Objects::with(json!({ "controlPlane": { "podAnnotations": { key: "true" } } }));
    let metadata = &objects.control_plane()["metadata"];
    assert_eq!(metadata["annotations"][key], "true");
    assert!(metadata["labels"][key].is_null());
}

#[test]
fn no_service_monitor_or_budget_selects_a_hooks_pod() {
    let objects = Objects::with(json!({ "monitoring": { "podMonitor": true } }));
    let selector_of = |kind, name| objects.get(kind, name)["spec"]["selector"].clone();
    let monitor = selector_of("PodMonitor", "modelcache");
    assert!(selects(&monitor, &labels_of("control-plane")));
    assert!(selects(&monitor, &labels_of("daemon")));

    let selectors = [
        monitor,
        selector_of("PodDisruptionBudget", "modelcache"),
        json!({ "matchLabels": selector_of("Service", "modelcache") }),
        json!({ "matchLabels": selector_of("Service", "modelcache-node") }),
    ];
    for job in objects.of_kind("Job") {
        let labels = &job["spec"]["template"]["metadata"]["labels"];
        for selector in &selectors {
            assert!(!selects(selector, labels), "{selector} selects {labels}");
        }
    }
}

#[test]
fn the_webhooks_and_the_daemons_values_reach_the_control_plane() {
    let group = json!({
        "storage": { "local": { "requireMount": true } },
        "daemon": { "podLabels": { "a": "b" }, "podAnnotations": { "c": "d" } },
    });
    let mut webhook = json!({
        "image": "public/$(NAME):1",
        "imagePullSecrets": [{ "name": "registry" }],
        "resources": { "limits": { "memory": "128Mi" } },
    });
    let objects = Objects::with(json!({
        "clusterDomain": "corp.example",
        "daemon": { "podLabels": { "team": "ml" }, "podAnnotations": { "owner": "me" } },
        "nodeGroups": { "g": group },
        "webhook": webhook,
    }));
    assert_eq!(objects.get("CacheNodeGroup", "g")["spec"], group);

    let pod = objects.control_plane();
    assert_eq!(variable(pod, "MODELCACHE_CLUSTER_DOMAIN"), "corp.example");
    let defaults = json_variable(pod, "MODELCACHE_DAEMON_DEFAULTS");
    assert_eq!(defaults["podLabels"]["team"], "ml");
    assert_eq!(defaults["podAnnotations"]["owner"], "me");

    // The kubelet turns `$$` into `$`.
    webhook["image"] = json!("public/$$(NAME):1");
    assert_eq!(json_variable(pod, "MODELCACHE_WEBHOOK_SETTINGS"), webhook);
}

#[test]
fn the_notes_warn_of_a_private_image_that_tenants_cannot_pull() {
    let private = "imagePullSecrets[0].name=registry";
    for (values, warns) in [
        (private.to_owned(), true),
        (format!("{private},webhook.image=public"), false),
        (format!("{private},webhook.{private}"), false),
        (format!("{private},webhook.enabled=false"), false),
        ("logLevel=info".to_owned(), false),
    ] {
        let args = ["install", "m", CHART, "--dry-run=client", "--set", &values];
        let ran = Sandbox::new().spawn_program("helm", &args).finish();
        let printed = ran.succeeds().stdout;
        assert_eq!(printed.contains("Kubernetes 1.35"), warns, "{values}");
    }
}

#[test]
fn each_webhook_has_a_configuration_that_a_rollback_can_remove_whole() {
    let objects = Objects::with(json!({}));
    for name in WEBHOOKS {
        let configuration = objects.get("MutatingWebhookConfiguration", name);
        assert_eq!(items(&configuration["webhooks"]).len(), 1, "{name}");
    }
}

#[test]
fn aks_is_told_to_leave_the_webhooks_alone() {
    let objects = Objects::with(json!({}));
    for name in WEBHOOKS {
        let metadata = &objects.get("MutatingWebhookConfiguration", name)["metadata"];
        assert_eq!(
            metadata["annotations"]["admissions.enforcer/disabled"],
            "true"
        );
    }
}

#[test]
fn the_flow_schema_is_optional_and_takes_only_our_lease_calls() {
    assert!(Objects::with(json!({})).of_kind("FlowSchema").is_empty());

    let objects = Objects::with(json!({ "flowSchema": { "enabled": true } }));
    let spec = &objects.get("FlowSchema", "modelcache-leader-election")["spec"];
    assert_eq!(
        spec["priorityLevelConfiguration"]["name"],
        "leader-election"
    );
    assert!(spec["matchingPrecedence"].as_u64().unwrap() < 9000);
    let rule = &spec["rules"][0];
    assert_eq!(
        rule["subjects"][0]["serviceAccount"],
        json!({ "name": "modelcache", "namespace": "modelcache" })
    );
    assert_eq!(rule["resourceRules"][0]["resources"], json!(["leases"]));
}

#[test]
fn an_upgrade_awaits_the_daemons_unless_told_not_to_or_nothing_would_update_them() {
    let name = "modelcache-await-daemons";
    let objects = Objects::with(json!({}));
    let job = objects.get("Job", name);
    let annotations = &job["metadata"]["annotations"];
    assert_eq!(annotations["helm.sh/hook"], "post-upgrade");
    assert_eq!(
        annotations["helm.sh/hook-output-log-policy"],
        "hook-succeeded,hook-failed"
    );
    assert_eq!(job["spec"]["backoffLimit"], 0);
    let pod = &job["spec"]["template"];
    assert_eq!(pod["spec"]["serviceAccountName"], "modelcache");
    assert_eq!(container(pod)["args"], json!(["await-daemons"]));
    assert_eq!(
        json_variable(pod, "MODELCACHE_DAEMON_DEFAULTS"),
        json_variable(objects.control_plane(), "MODELCACHE_DAEMON_DEFAULTS")
    );

    for values in [
        json!({ "upgradeCheck": false }),
        json!({ "controlPlane": { "replicas": 0 } }),
    ] {
        assert!(Objects::with(values).find("Job", name).is_none());
    }
}

/// The verbs that a role allows on a resource, in alphabetical order.
fn verbs(role: &Value, group: &str, resource: &str) -> String {
    let mut verbs = BTreeSet::new();
    for rule in items(&role["rules"]) {
        if items(&rule["apiGroups"]).contains(&json!(group))
            && items(&rule["resources"]).contains(&json!(resource))
        {
            verbs.extend(items(&rule["verbs"]).iter().map(text));
        }
    }
    Vec::from_iter(verbs).join(" ")
}

#[test]
fn the_control_plane_writes_catalogs_and_former_caches_and_users_only_read_them() {
    let objects = Objects::with(json!({}));
    let ours = "modelcache.dev";
    let read = "get list watch";
    let write = "create delete list patch watch";
    for (group, resource, expected) in [
        ("", "pods", read),
        ("", "limitranges", "list watch"),
        ("apps", "replicasets", "get"),
        ("apps", "controllerrevisions", "get"),
        ("batch", "jobs", read),
        ("ray.io", "rayclusters", "get"),
        (ours, "formercaches", write),
        (ours, "formercaches/status", "patch"),
        (ours, "modelcatalogs", write),
        (ours, "modelpolicies", read),
    ] {
        let role = objects.get("ClusterRole", "modelcache");
        assert_eq!(verbs(role, group, resource), expected, "{resource}");
    }
    for name in ["modelcache-view", "modelcache-edit", "modelcache-admin"] {
        let role = objects.get("ClusterRole", name);
        assert_eq!(verbs(role, ours, "modelcatalogs"), read);
        assert_eq!(verbs(role, ours, "modelpolicies"), read);
        assert_eq!(verbs(role, ours, "formercaches"), read);
    }
    let operator = objects.get("ClusterRole", "modelcache-operator");
    assert_eq!(verbs(operator, ours, "formercaches"), read);
}

#[test]
fn the_policy_and_the_webhook_both_know_substitute_claims() {
    let objects = Objects::with(json!({}));
    let name = "modelcache-read-only";
    let webhook = &objects.get("MutatingWebhookConfiguration", name)["webhooks"][0];
    assert_eq!(webhook["failurePolicy"], "Ignore");
    let conditions = webhook["matchConditions"].to_string();
    assert!(!conditions.contains("readOnly"), "{conditions}");

    let variables = objects.get("ValidatingAdmissionPolicy", name)["spec"]["variables"].to_string();
    for expressions in [conditions, variables] {
        let (_, rest) = expressions.split_once(".matches('").unwrap();
        let (pattern, _) = rest.split_once('\'').unwrap();
        let claims = "m m.g m.alt0.g m.alt1.g m.alt8.g m.alt9.g m.alt11.g m.x.g m.alt1.x.g";
        let script = format!("printf '%s\\n' {claims} | grep -E '{pattern}'");
        let matched = Sandbox::new().shell(&script);
        assert_eq!(matched.trim(), "m.g\nm.alt1.g\nm.alt8.g");
    }
}

#[test]
fn the_alert_for_the_root_disk_is_opt_in() {
    for is_wanted in [false, true] {
        let monitoring = json!({ "alerts": true, "alertOnRootDisk": is_wanted });
        let objects = Objects::with(json!({ "monitoring": monitoring }));
        let rules = objects.get("PrometheusRule", "modelcache").to_string();
        assert_says(&rules, &["ModelcacheNoLeader", "ModelcachePodsWaitLong"]);
        assert_eq!(rules.contains("ModelcacheOnRootDisk"), is_wanted);
    }
}
