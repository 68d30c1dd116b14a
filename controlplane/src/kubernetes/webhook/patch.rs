//! Builds the operations of the JSON patch that a webhook answers with.

use std::collections::BTreeSet;

use serde_json::{Value, json};

/// Sets each top-level field of the spec that has changed.
pub fn of_spec(old_spec: &Value, new_spec: &Value) -> Vec<Value> {
    let mut patch = Vec::new();
    for (field, value) in new_spec.as_object().into_iter().flatten() {
        if old_spec[field] != *value {
            patch.push(json!({ "op": "add", "path": format!("/spec/{field}"), "value": value }));
        }
    }
    patch
}

/// Adds `items` to an annotation that is a list with commas.
pub fn extend_list(metadata: &Value, annotation: &str, items: &[&str]) -> Value {
    let own = metadata["annotations"][annotation]
        .as_str()
        .unwrap_or_default();
    let mut all: BTreeSet<_> = own.split_terminator(',').collect();
    all.extend(items);
    let path = format!("/metadata/annotations/{}", annotation.replace('/', "~1"));
    json!({ "op": "add", "path": path, "value": Vec::from_iter(all).join(",") })
}
