//! The settings of a group's daemon: the group's own where it gives them, and else the chart's.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PodSecurityContext, SeccompProfile};
use modelcache_manifest::{Amount, Error, Rate, Result, quoted};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kubernetes::resources::{
    Scalar,
    group::{CacheNodeGroupSpec, CpuAndMemory, Daemon, Resources},
};

/// The image's user and group.
pub const USER: i64 = 65532;

/// The chart's `daemon` values.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonDefaults {
    #[serde(flatten)]
    pub daemon: Daemon,
    pub image_pull_secrets: Vec<Value>,
    /// More variables for every daemon, as in a container.
    pub env: Vec<Value>,
    /// The ConfigMap with further CAs, as a source of a projected volume.
    pub extra_cas: Option<Value>,
    #[serde(skip)]
    flaw: Option<Error>,
}

impl DaemonDefaults {
    /// Malformed values become a condition of each group, and stop nothing that runs.
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|error| {
            let flaw = Error::invalid(format!(
                "the chart's daemon values are malformed ({error}); mend them, and upgrade"
            ));
            Self {
                flaw: Some(flaw),
                ..Self::default()
            }
        })
    }
}

pub struct DaemonSettings {
    pub image: String,
    pub image_pull_policy: String,
    pub resources: Value,
    pub pod_security_context: PodSecurityContext,
    pub priority_class_name: Option<String>,
    pub limit: Option<Amount>,
    pub keep_free: Amount,
    pub per_namespace: Option<Amount>,
    pub scrub_every: Option<Duration>,
    pub scrub_rate: Option<Rate>,
    pub origin_rate: Option<Rate>,
    pub peer_rate: Option<Rate>,
}

pub fn settings(group: &CacheNodeGroupSpec, defaults: &DaemonDefaults) -> Result<DaemonSettings> {
    defaults.flaw.clone().map_or(Ok(()), Err)?;
    let layers = [&group.daemon, &defaults.daemon];
    let text = |field: fn(&Daemon) -> &Option<String>| {
        layers
            .iter()
            .filter_map(|layer| field(layer).as_deref())
            .map(str::trim)
            .find(|it| !it.is_empty())
            .map(String::from)
    };
    let resource = |name: &str,
                    kind: fn(&Resources) -> &Option<CpuAndMemory>,
                    field: fn(&CpuAndMemory) -> &Option<Scalar>| {
        let given = layers
            .iter()
            .find_map(|layer| Scalar::text(field(kind(layer.resources.as_ref()?).as_ref()?)));
        match given {
            Some(text) if quantity(&text).is_none() => Err(malformed(
                &format!("daemon.resources.{name}"),
                &text,
                "500m, 2 or 512Mi",
            )),
            given => Ok(given),
        }
    };

    let image = text(|it| &it.image).unwrap_or_default();
    if image.is_empty() || image.contains(char::is_whitespace) {
        return Err(malformed(
            "daemon.image",
            &image,
            "registry.example.com/modelcache:0.1.0",
        ));
    }
    let image_pull_policy =
        text(|it| &it.image_pull_policy).unwrap_or_else(|| "IfNotPresent".into());
    if !["Always", "IfNotPresent", "Never"].contains(&image_pull_policy.as_str()) {
        return Err(malformed(
            "daemon.imagePullPolicy",
            &image_pull_policy,
            "Always, IfNotPresent or Never",
        ));
    }
    Ok(DaemonSettings {
        image,
        image_pull_policy,
        resources: json!({
            "requests": {
                "cpu": resource("requests.cpu", |it| &it.requests, |it| &it.cpu)?,
                "memory": resource("requests.memory", |it| &it.requests, |it| &it.memory)?,
            },
            "limits": {
                "cpu": resource("limits.cpu", |it| &it.limits, |it| &it.cpu)?,
                "memory": resource("limits.memory", |it| &it.limits, |it| &it.memory)?,
            },
        }),
        pod_security_context: layers
            .iter()
            .find_map(|it| it.pod_security_context.clone())
            .unwrap_or_else(usual_context),
        priority_class_name: text(|it| &it.priority_class_name),
        origin_rate: parsed("bandwidth.origin", &group.bandwidth.origin)?,
        peer_rate: parsed("bandwidth.peers", &group.bandwidth.peers)?,
        per_namespace: parsed(
            "storage.perNamespaceLimit",
            &group.storage.per_namespace_limit,
        )?,
        scrub_rate: parsed("storage.scrub.rate", &group.storage.scrub.rate)?,
        scrub_every: group
            .storage
            .scrub
            .every
            .as_deref()
            .map(period)
            .transpose()?,
        limit: parsed("storage.limit", &group.storage.limit)?,
        // The kubelet evicts pods at 10% free, and at 15% where images share the disk.
        keep_free: parsed("storage.keepFree", &group.storage.keep_free)?
            .unwrap_or(Amount::Percent(15)),
    })
}

/// Without `OnRootMismatch`, the kubelet would walk the whole cache at each start of the daemon.
fn usual_context() -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(USER),
        run_as_group: Some(USER),
        fs_group: Some(USER),
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..PodSecurityContext::default()
    }
}

fn parsed<T: std::str::FromStr<Err = Error>>(
    field: &str,
    given: &Option<Scalar>,
) -> Result<Option<T>> {
    Scalar::text(given)
        .map(|text| text.parse().map_err(|error: Error| error.about(field)))
        .transpose()
}

fn period(text: &str) -> Result<Duration> {
    let parsed = humantime::parse_duration(text.trim())
        .ok()
        .filter(|it| (1..=365 * 24 * 3600).contains(&it.as_secs()));
    parsed.ok_or_else(|| malformed("storage.scrub.every", text, "24h or 7d, up to a year"))
}

fn malformed(field: &str, value: &str, example: &str) -> Error {
    Error::invalid(format!(
        "{field}: {} is not valid; write it like {example}",
        quoted(value)
    ))
}

/// The value of a Kubernetes quantity that is not negative.
pub fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = |suffixes: [&str; 6], base: f64| {
        Some(
            base.powi(
                suffixes
                    .iter()
                    .position(|it| **it == text[number.len()..])? as i32
                    + 1,
            ),
        )
    };
    let factor = match &text[number.len()..] {
        "" => 1.0,
        "m" => 0.001,
        _ => power(["k", "M", "G", "T", "P", "E"], 1000.0)
            .or(power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], 1024.0))?,
    };
    number
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0)
        .map(|number| number * factor)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settle(group: Value) -> Result<DaemonSettings> {
        let resources = json!({ "requests": { "cpu": "100m", "memory": "256Mi" }, "limits": { "cpu": 2, "memory": "1Gi" } });
        let defaults =
            serde_json::from_value(json!({ "image": "chart:1", "resources": resources })).unwrap();
        settings(&serde_json::from_value(group).unwrap(), &defaults)
    }

    #[test]
    fn each_value_that_is_omitted_or_empty_takes_its_default() {
        let resources = json!({ "requests": { "cpu": "" }, "limits": { "memory": "2Gi" } });
        let settled = settle(json!({ "daemon": { "image": "", "resources": resources } })).unwrap();
        let expected = json!({ "requests": { "cpu": "100m", "memory": "256Mi" }, "limits": { "cpu": "2", "memory": "2Gi" } });
        assert_eq!(
            (settled.image.as_str(), settled.resources),
            ("chart:1", expected)
        );
    }

    #[test]
    fn a_malformed_value_is_named() {
        let defaults =
            DaemonDefaults::parse(r#"{"image": "i", "podSecurityContext": {"runAsUser": "me"}}"#);
        assert!(
            settings(&CacheNodeGroupSpec::default(), &defaults)
                .err()
                .unwrap()
                .message
                .contains("chart's daemon values")
        );
        for (group, field) in [
            (
                json!({ "daemon": { "resources": { "limits": { "memory": "1GB" } } } }),
                "daemon.resources.limits.memory: \"1GB\"",
            ),
            (
                json!({ "daemon": { "resources": { "requests": { "cpu": "lots" } } } }),
                "daemon.resources.requests.cpu",
            ),
            (
                json!({ "daemon": { "resources": { "requests": { "cpu": -1 } } } }),
                "daemon.resources.requests.cpu",
            ),
            (
                json!({ "daemon": { "imagePullPolicy": "always" } }),
                "daemon.imagePullPolicy",
            ),
            (
                json!({ "daemon": { "image": "two words" } }),
                "daemon.image",
            ),
            (
                json!({ "storage": { "keepFree": "120%" } }),
                "storage.keepFree",
            ),
        ] {
            let message = settle(group).err().unwrap().message;
            assert!(message.starts_with(field), "{message}");
        }
    }
}
