//! Builds a group's DaemonSet.

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, RollingUpdateDaemonSet},
        core::v1::{
            Affinity, ConfigMapProjection, Container, ContainerPort, EnvVar, EnvVarSource,
            HTTPGetAction, NodeAffinity, ObjectFieldSelector, PodAffinityTerm, PodAntiAffinity,
            PodSpec, PodTemplateSpec, Probe, ProjectedVolumeSource, ServiceAccountTokenProjection,
            Volume, VolumeProjection,
        },
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::ResourceExt;

use crate::kubernetes::{
    cluster::{membership::node_selector, object::is_deleted},
    names::{
        self, APP_NAME, CA, CA_KEY, COMPONENT, DAEMON_ACCOUNT, GROUP, HUB_PORT, PRODUCT, SPEC_HASH,
        component,
    },
    objects::{
        metadata::{owned_by, string_map},
        pod::{
            CACHE_VOLUME, GroupTemplates, TRUST_PATH, claim_volume, env_var, following_mount,
            literal, read_only_mount,
        },
    },
};

const PORT: i32 = 7070;
const PORT_NAME: &str = "grpc";
const TRUST_VOLUME: &str = "trust";

pub fn build(templates: &GroupTemplates) -> DaemonSet {
    let group = templates.group;
    let name = names::group_object(&group.name_any());
    let pod = pod_spec(templates, &name);
    let pod_metadata = templates.pod_metadata(component::DAEMON, &pod);

    let spec = DaemonSetSpec {
        selector: matching([(COMPONENT, component::DAEMON), (GROUP, &group.name_any())]),
        template: PodTemplateSpec {
            metadata: Some(pod_metadata),
            spec: Some(pod),
        },
        update_strategy: Some(DaemonSetUpdateStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(RollingUpdateDaemonSet {
                // A dead node counts as unavailable. With the default of 1 it would stop an
                // upgrade.
                max_unavailable: Some(IntOrString::String("33%".into())),
                max_surge: None,
            }),
        }),
        ..DaemonSetSpec::default()
    };
    DaemonSet {
        metadata: owned_by(
            group,
            component::DAEMON,
            Some(&templates.settings.namespace),
            &name,
        ),
        spec: Some(spec),
        status: None,
    }
}

pub fn template_of(daemon_set: &DaemonSet) -> Option<&PodTemplateSpec> {
    Some(&daemon_set.spec.as_ref()?.template)
}

/// The hash that the template's pods carry.
pub fn template_hash(template: &PodTemplateSpec) -> Option<&String> {
    template
        .metadata
        .as_ref()?
        .annotations
        .as_ref()?
        .get(SPEC_HASH)
}

pub fn pod_hash(daemon_set: &DaemonSet) -> Option<&String> {
    template_hash(template_of(daemon_set)?)
}

/// Whether Kubernetes has seen the DaemonSet's present spec.
pub fn is_observed(daemon_set: &DaemonSet) -> bool {
    let observed = daemon_set
        .status
        .as_ref()
        .and_then(|status| status.observed_generation);
    !is_deleted(daemon_set) && observed == daemon_set.metadata.generation
}

fn matching<const N: usize>(labels: [(&str, &str); N]) -> LabelSelector {
    LabelSelector {
        match_labels: Some(string_map(labels)),
        match_expressions: None,
    }
}

fn pod_spec(templates: &GroupTemplates, claim: &str) -> PodSpec {
    PodSpec {
        service_account_name: Some(DAEMON_ACCOUNT.into()),
        priority_class_name: templates.daemon.priority_class_name.clone(),
        security_context: Some(templates.daemon.pod_security_context.clone()),
        affinity: Some(affinity(templates)),
        containers: vec![container(templates)],
        volumes: Some(vec![
            claim_volume(CACHE_VOLUME, claim),
            trust_volume(templates),
        ]),
        ..templates.base_pod()
    }
}

/// A daemon runs on the group's nodes, and never beside another group's daemon.
fn affinity(templates: &GroupTemplates) -> Affinity {
    let any_daemon = PodAffinityTerm {
        topology_key: "kubernetes.io/hostname".into(),
        label_selector: Some(matching([
            (APP_NAME, PRODUCT),
            (COMPONENT, component::DAEMON),
        ])),
        ..PodAffinityTerm::default()
    };
    Affinity {
        node_affinity: Some(NodeAffinity {
            required_during_scheduling_ignored_during_execution: Some(node_selector(
                templates.group,
            )),
            ..NodeAffinity::default()
        }),
        pod_anti_affinity: Some(PodAntiAffinity {
            required_during_scheduling_ignored_during_execution: Some(vec![any_daemon]),
            ..PodAntiAffinity::default()
        }),
        pod_affinity: None,
    }
}

/// The daemon's token for the control plane, our CA, and the chart's further CAs.
fn trust_volume(templates: &GroupTemplates) -> Volume {
    let token = VolumeProjection {
        service_account_token: Some(ServiceAccountTokenProjection {
            audience: Some(PRODUCT.into()),
            expiration_seconds: Some(3600),
            path: "token".into(),
        }),
        ..VolumeProjection::default()
    };
    let ca = VolumeProjection {
        config_map: Some(ConfigMapProjection {
            name: CA.into(),
            ..ConfigMapProjection::default()
        }),
        ..VolumeProjection::default()
    };
    let mut sources = vec![token, ca];
    sources.extend(templates.settings.daemon.extra_cas.clone());
    Volume {
        name: TRUST_VOLUME.into(),
        projected: Some(ProjectedVolumeSource {
            sources: Some(sources),
            default_mode: None,
        }),
        ..Volume::default()
    }
}

fn container(templates: &GroupTemplates) -> Container {
    let mut env = vec![
        env_from_field("MODELCACHE_NODE", "spec.nodeName"),
        env_from_field("MODELCACHE_ADVERTISE", "status.podIP"),
    ];
    // These are variables, since the image of an earlier release would refuse unknown flags.
    let local = &templates.group.spec.storage.local;
    env.extend(
        local
            .prepare
            .then(|| env_var("MODELCACHE_AWAIT_PREPARE", "true")),
    );
    env.extend(
        local
            .require_mount
            .then(|| env_var("MODELCACHE_REQUIRE_MOUNT", "true")),
    );
    env.extend(templates.settings.daemon.env.iter().cloned());
    let mut ports = vec![port(PORT_NAME, PORT)];
    if let Some(hub) = &templates.settings.daemon.hub_endpoint {
        env.push(env_var("MODELCACHE_HUB_LISTEN", &format!(":{HUB_PORT}")));
        env.extend(hub.env.iter().cloned());
        ports.push(port("hub", HUB_PORT));
    }
    Container {
        args: Some(args(templates)),
        env: Some(env),
        ports: Some(ports),
        resources: Some(templates.daemon.resources.clone()),
        // A new daemon has no certificate, and cannot answer, until it reaches the control plane.
        startup_probe: Some(Probe {
            period_seconds: Some(1),
            timeout_seconds: Some(1),
            failure_threshold: Some(600),
            ..health_probe()
        }),
        readiness_probe: Some(Probe {
            period_seconds: Some(2),
            failure_threshold: Some(5),
            ..health_probe()
        }),
        liveness_probe: Some(Probe {
            period_seconds: Some(10),
            failure_threshold: Some(6),
            ..health_probe()
        }),
        security_context: Some(templates.restricted_context()),
        volume_mounts: Some(vec![
            following_mount(CACHE_VOLUME, templates.cache_path()),
            read_only_mount(TRUST_VOLUME, TRUST_PATH),
        ]),
        ..templates.own_container(component::DAEMON)
    }
}

fn port(name: &str, number: i32) -> ContainerPort {
    ContainerPort {
        name: Some(name.into()),
        container_port: number,
        ..ContainerPort::default()
    }
}

fn args(templates: &GroupTemplates) -> Vec<String> {
    let daemon = &templates.daemon;
    let control_plane = names::control_plane_host(&templates.settings.namespace);
    let mut args = vec![
        "daemon".into(),
        "--in-cluster".into(),
        format!("--listen=:{PORT}"),
        format!("--control-plane=https://{control_plane}:7071"),
        format!("--group={}", templates.group.name_any()),
        format!("--cache-dir={}", literal(templates.cache_path())),
        format!("--tls-ca={TRUST_PATH}/{CA_KEY}"),
        format!("--token-file={TRUST_PATH}/token"),
        format!("--keep-free={}", daemon.keep_free),
    ];
    let optional = [
        daemon.limit.map(|limit| format!("--limit={limit}")),
        daemon
            .per_namespace
            .map(|limit| format!("--per-namespace-limit={limit}")),
        daemon
            .scrub_every
            .map(|every| format!("--scrub-every={}", every.as_secs())),
        daemon
            .scrub_rate
            .map(|rate| format!("--scrub-rate={}", rate.0)),
        daemon
            .origin_rate
            .map(|rate| format!("--origin-bandwidth={}", rate.0)),
        daemon
            .peer_rate
            .map(|rate| format!("--peer-bandwidth={}", rate.0)),
    ];
    args.extend(optional.into_iter().flatten());
    args
}

fn env_from_field(name: &str, field_path: &str) -> EnvVar {
    let field = ObjectFieldSelector {
        field_path: field_path.into(),
        api_version: None,
    };
    EnvVar {
        name: name.into(),
        value: None,
        value_from: Some(EnvVarSource {
            field_ref: Some(field),
            ..EnvVarSource::default()
        }),
    }
}

fn health_probe() -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            scheme: Some("HTTPS".into()),
            port: IntOrString::String(PORT_NAME.into()),
            path: Some("/healthz".into()),
            ..HTTPGetAction::default()
        }),
        timeout_seconds: Some(5),
        ..Probe::default()
    }
}
