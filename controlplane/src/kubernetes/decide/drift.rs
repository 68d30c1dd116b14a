//! Whether an object needs writing. What others have added to it does not count, so we never fight them.

use kube::{Resource, ResourceExt, api::ApiResource};
use modelcache_manifest::Digest;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Change, Step, Target, daemon::quantity, is_deleted};
use crate::kubernetes::{api::without_blanks, names::SPEC_HASH};

/// `wanted` has no apiVersion or kind: they come from `K`.
pub fn apply<K: Resource<DynamicType = ()> + Serialize>(
    wanted: Value,
    live: Option<&K>,
) -> Option<Step> {
    let mut object = without_blanks(wanted);
    // The hash shows a field that we no longer ask for, which no comparison with the live object can.
    object["metadata"]["annotations"][SPEC_HASH] = json!(Digest::of(object.to_string()).prefix(16));
    if live.is_some_and(|live| is_deleted(live) || covers(&json!(live), &object)) {
        return None;
    }
    object["apiVersion"] = json!(K::api_version(&()));
    object["kind"] = json!(K::kind(&()));
    let text = |field: &str| object["metadata"][field].as_str().map(String::from);
    Some(Step {
        target: Target {
            resource: ApiResource::erase::<K>(&()),
            namespace: text("namespace"),
            name: text("name")?,
        },
        seen_version: live.and_then(ResourceExt::resource_version),
        change: Change::Apply {
            object,
            replaces_uid: live.and_then(ResourceExt::uid),
        },
    })
}

/// Whether `live` has all that `wanted` has. The API server drops empty values.
fn covers(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(name, value)| match name.as_str() {
            "cpu" | "memory" => is_same_quantity(&live[name], value),
            _ => covers(&live[name], value),
        }),
        Value::Array(items) => items.iter().all(|item| {
            live.as_array()
                .is_some_and(|live| live.iter().any(|it| covers(it, item)))
        }),
        _ => live == wanted || (live.is_null() && wanted == ""),
    }
}

/// The API server respells `1024Mi` as `1Gi`, and rounds up to a thousandth.
fn is_same_quantity(live: &Value, wanted: &Value) -> bool {
    let value = |text: &Value| quantity(text.as_str()?);
    value(live)
        .zip(value(wanted))
        .is_some_and(|(live, wanted)| (live - wanted).abs() < 0.000_999)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[test]
    fn additions_are_left_alone_while_edits_and_dropped_fields_are_written() {
        let wanted = || json!({ "metadata": { "name": "p" }, "spec": { "hostname": "h", "tolerations": [{ "key": "ours" }] } });
        let Change::Apply { object, .. } = apply::<Pod>(wanted(), None).unwrap().change else {
            panic!()
        };
        let needs_writing = |wanted, edit: fn(&mut Value)| {
            let mut live = object.clone();
            edit(&mut live);
            apply(wanted, Some(&serde_json::from_value::<Pod>(live).unwrap())).is_some()
        };
        assert!(!needs_writing(wanted(), |live| live["spec"]["dnsPolicy"] =
            json!("Default")));
        assert!(!needs_writing(
            wanted(),
            |live| live["spec"]["tolerations"] = json!([{ "key": "theirs" }, { "key": "ours" }])
        ));
        assert!(needs_writing(
            wanted(),
            |live| live["spec"]["tolerations"] = json!([{ "key": "theirs" }])
        ));
        assert!(needs_writing(wanted(), |live| live["spec"]["hostname"] = json!("edited")));
        assert!(needs_writing(
            json!({ "metadata": { "name": "p" }, "spec": { "hostname": "h" } }),
            |_| ()
        ));
    }

    #[test]
    fn a_respelled_quantity_is_no_edit() {
        let same = |live, wanted| covers(&json!({ "memory": live }), &json!({ "memory": wanted }));
        assert!(
            same("1Gi", "1024Mi")
                && same("1500m", "1.5")
                && same("1536Mi", "1.5Gi")
                && same("1k", "1e3")
        );
        assert!(!same("1G", "1Gi") && !same("101m", "100m"));
    }
}
