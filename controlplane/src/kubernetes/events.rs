//! Records a Kubernetes event when an object's conditions change.

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event as EventObject},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
    runtime::events::{Event, EventType},
};
use modelcache_manifest::Digest;

use super::{
    api::{call, describe, status_code, with_timeout},
    names::PRODUCT,
};
use crate::model::Condition;

const MAX_EVENT_BYTES: usize = 1000;

/// Returns one event for each condition whose status or reason has changed. Of several conditions
/// with the same reason, only one gets an event.
pub fn for_changes(before: &[Condition], after: &[Condition]) -> Vec<Event> {
    let mut changed: Vec<&Condition> = after
        .iter()
        .filter(|condition| has_changed(condition, before) && deserves_event(condition))
        .collect();
    // `Resolved` comes first, and the others follow in the order of their reasons.
    changed.sort_by_key(|condition| (condition.type_ != "Resolved", &condition.reason));
    changed.dedup_by_key(|condition| &condition.reason);

    changed
        .into_iter()
        .map(|condition| event_for(condition, after))
        .collect()
}

fn has_changed(condition: &Condition, before: &[Condition]) -> bool {
    !before.iter().any(|old| {
        old.type_ == condition.type_
            && old.is_true == condition.is_true
            && old.reason == condition.reason
    })
}

/// Leaves out the changes that the event of another condition already reports.
fn deserves_event(condition: &Condition) -> bool {
    match condition.type_.as_str() {
        "Ready" => true,
        "Reconciling" => false,
        _ => condition.is_true,
    }
}

fn reports_problem(condition: &Condition) -> bool {
    let is_normal_type = ["Ready", "Resolved", "Reconciling"].contains(&condition.type_.as_str());
    condition.is_true && !is_normal_type
}

/// The event is a warning if any of the object's conditions reports a problem with the same reason.
fn event_for(condition: &Condition, all: &[Condition]) -> Event {
    let is_warning = all
        .iter()
        .any(|other| other.reason == condition.reason && reports_problem(other));
    let type_ = if is_warning {
        EventType::Warning
    } else {
        EventType::Normal
    };
    event(type_, &condition.reason, &condition.message)
}

pub fn event(type_: EventType, reason: &str, note: &str) -> Event {
    Event {
        type_,
        reason: reason.into(),
        note: Some(note.into()),
        action: "Reconcile".into(),
        secondary: None,
    }
}

/// Creates the events in the cluster. A failure is only logged.
///
/// It does not use kube's recorder, which would merge a new message into an old event. The recorder
/// also names an event after its object, and a node's name can be too long for that.
pub async fn publish(client: &Client, object: &ObjectReference, events: &[Event]) {
    let namespace = object.namespace.as_deref().unwrap_or("default");
    let api = Api::<EventObject>::namespaced(client.clone(), namespace);
    let params = PostParams::default();

    for event in events {
        let event = event_object(object, event);
        if let Err(error) = call("record an event", api.create(&params, &event)).await {
            tracing::warn!("{error}");
        }
    }
}

/// Like [`publish`], but does nothing if the object has the event of this `id` already, as it may
/// from an earlier leader. It returns false in that case.
pub async fn publish_once(
    client: Client,
    object: ObjectReference,
    event: Event,
    id: String,
) -> bool {
    let api =
        Api::<EventObject>::namespaced(client, object.namespace.as_deref().unwrap_or("default"));
    let hash = Digest::of_fields([&id, object.uid.as_deref().unwrap_or_default()]);
    let mut event = event_object(&object, &event);
    event.metadata.name = Some(format!("{PRODUCT}.{}", hash.prefix(24)));
    match with_timeout(api.create(&PostParams::default(), &event)).await {
        Err(error) if status_code(&error) == Some(409) => return false,
        Err(error) => tracing::warn!("{}", describe("record an event", &error)),
        Ok(_) => {}
    }
    true
}

fn event_object(regarding: &ObjectReference, event: &Event) -> EventObject {
    let now = Timestamp::now();
    let name_hash = Digest::of(regarding.name.as_deref().unwrap_or_default()).prefix(8);
    let name = format!("{PRODUCT}.{:x}.{name_hash}", now.as_nanosecond());
    let type_ = if event.type_ == EventType::Warning {
        "Warning"
    } else {
        "Normal"
    };

    EventObject {
        metadata: ObjectMeta {
            name: Some(name),
            ..Default::default()
        },
        regarding: Some(regarding.clone()),
        event_time: Some(MicroTime(now)),
        type_: Some(type_.into()),
        reason: Some(event.reason.clone()),
        note: event
            .note
            .as_ref()
            .map(|note| note[..note.floor_char_boundary(MAX_EVENT_BYTES)].into()),
        action: Some(event.action.clone()),
        reporting_controller: Some(PRODUCT.into()),
        reporting_instance: Some(PRODUCT.into()),
        ..Default::default()
    }
}
