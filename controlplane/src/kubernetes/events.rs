//! Events, for changes of conditions.

use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder},
};

use super::{api::call, names::PRODUCT};
use crate::model::Condition;

const MAX_EVENT_BYTES: usize = 1000;

/// One event for each change of state. Those that another condition already tells are left out.
pub fn events(before: &[Condition], after: &[Condition]) -> Vec<Event> {
    let is_new = |it: &&Condition| {
        !before.iter().any(|old| (&old.kind, old.holds, &old.reason) == (&it.kind, it.holds, &it.reason))
    };
    let is_trouble = |reason: &str| {
        after
            .iter()
            .any(|it| it.holds && it.reason == reason && !["Ready", "Resolved", "Reconciling"].contains(&&*it.kind))
    };
    let mut told: Vec<_> =
        after.iter().filter(is_new).filter(|it| it.kind == "Ready" || (it.holds && it.kind != "Reconciling")).collect();
    told.sort_by_key(|it| (it.kind != "Resolved", &it.reason));
    told.dedup_by_key(|it| &it.reason);
    let event = |it: &Condition| Event {
        type_: if is_trouble(&it.reason) { EventType::Warning } else { EventType::Normal },
        reason: it.reason.clone(),
        note: Some(it.message[..it.message.floor_char_boundary(MAX_EVENT_BYTES)].into()),
        action: "Reconcile".into(),
        secondary: None,
    };
    told.into_iter().map(event).collect()
}

/// A new recorder each time: one that remembers would fold a new message into an old event.
pub async fn publish(client: &Client, object: &k8s_openapi::api::core::v1::ObjectReference, events: &[Event]) {
    for event in events {
        if let Err(problem) =
            call("record an event", Recorder::new(client.clone(), PRODUCT.into()).publish(event, object)).await
        {
            tracing::warn!("{problem}");
        }
    }
}
