//! Events, for changes of conditions.

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event as Record},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
    runtime::events::{Event, EventType},
};
use modelcache_manifest::Digest;

use super::{api::call, names::PRODUCT};
use crate::model::Condition;

const MAX_EVENT_BYTES: usize = 1000;

/// One event for each change of state. Those that another condition already tells are left out.
pub fn for_changes(before: &[Condition], after: &[Condition]) -> Vec<Event> {
    let is_new = |it: &&Condition| {
        !before.iter().any(|old| {
            (&old.type_, old.is_true, &old.reason) == (&it.type_, it.is_true, &it.reason)
        })
    };
    let is_trouble = |reason: &str| {
        after.iter().any(|it| {
            it.is_true
                && it.reason == reason
                && !["Ready", "Resolved", "Reconciling"].contains(&&*it.type_)
        })
    };
    let mut told: Vec<_> = after
        .iter()
        .filter(is_new)
        .filter(|it| it.type_ == "Ready" || (it.is_true && it.type_ != "Reconciling"))
        .collect();
    told.sort_by_key(|it| (it.type_ != "Resolved", &it.reason));
    told.dedup_by_key(|it| &it.reason);
    let event = |it: &Condition| Event {
        type_: if is_trouble(&it.reason) {
            EventType::Warning
        } else {
            EventType::Normal
        },
        reason: it.reason.clone(),
        note: Some(it.message[..it.message.floor_char_boundary(MAX_EVENT_BYTES)].into()),
        action: "Reconcile".into(),
        secondary: None,
    };
    told.into_iter().map(event).collect()
}

/// kube's recorder would fold a new message into an old event, and names an event after its object, which a node's
/// name can be too long for.
pub async fn publish(client: &Client, object: &ObjectReference, events: &[Event]) {
    let api = Api::namespaced(
        client.clone(),
        object.namespace.as_deref().unwrap_or("default"),
    );
    for event in events {
        let now = Timestamp::now();
        let name = format!(
            "{PRODUCT}.{:x}.{}",
            now.as_nanosecond(),
            Digest::of(object.name.as_deref().unwrap_or_default()).prefix(8)
        );
        let record = Record {
            metadata: ObjectMeta {
                name: Some(name),
                ..Default::default()
            },
            regarding: Some(object.clone()),
            event_time: Some(MicroTime(now)),
            type_: Some(
                if event.type_ == EventType::Warning {
                    "Warning"
                } else {
                    "Normal"
                }
                .into(),
            ),
            reason: Some(event.reason.clone()),
            note: event.note.clone(),
            action: Some(event.action.clone()),
            reporting_controller: Some(PRODUCT.into()),
            reporting_instance: Some(PRODUCT.into()),
            ..Default::default()
        };
        if let Err(error) = call(
            "record an event",
            api.create(&PostParams::default(), &record),
        )
        .await
        {
            tracing::warn!("{error}");
        }
    }
}
