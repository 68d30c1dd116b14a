//! Merges the messages that have queued up, since applying assignments costs a write to the disk.

use std::time::Duration;

use modelcache_proto::fleet::{Assignment, ConnectResponse, Directions, Errand};

const INTERVAL_PER_MODEL: Duration = Duration::from_micros(100);
const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// The least time between two changes of a node's assignments. It grows with the node's models,
/// since a change looks at each.
pub fn assignment_interval(models: usize) -> Duration {
    (INTERVAL_PER_MODEL * models as u32).min(MAX_INTERVAL)
}

#[derive(Default)]
pub struct Coalesced {
    /// A model may be in it twice. The later entry counts, and the removals come before all.
    pub assignments: Option<ConnectResponse>,
    pub directions: Option<Directions>,
    pub admin_ops: Vec<Errand>,
}

pub fn coalesce(messages: Vec<ConnectResponse>) -> Coalesced {
    let mut merged = Coalesced::default();
    for mut message in messages {
        if message.directions.is_some() {
            merged.directions = message.directions;
        } else if let Some(admin_op) = message.errand {
            merged.admin_ops.push(admin_op);
        } else {
            if message.is_partial
                && let Some(mut earlier) = merged.assignments
            {
                earlier.models.retain(|model| !removes(&message, model));
                message.removed.append(&mut earlier.removed);
                earlier.models.append(&mut message.models);
                message.models = earlier.models;
                message.is_partial = earlier.is_partial;
            }
            merged.assignments = Some(message);
        }
    }
    merged
}

fn removes(message: &ConnectResponse, model: &Assignment) -> bool {
    let mut removed = message.removed.iter();
    removed.any(|other| other.namespace == model.namespace && other.name == model.name)
}

#[cfg(test)]
mod tests {
    use modelcache_proto::fleet::ModelRef;

    use super::*;

    fn whole(names: &[&str]) -> ConnectResponse {
        let models = names
            .iter()
            .map(|name| Assignment {
                name: (*name).into(),
                ..Default::default()
            })
            .collect();
        ConnectResponse {
            models,
            ..Default::default()
        }
    }

    fn partial(names: &[&str]) -> ConnectResponse {
        ConnectResponse {
            is_partial: true,
            ..whole(names)
        }
    }

    #[test]
    fn a_removal_undoes_only_what_came_before_it() {
        let mut removal = partial(&[]);
        removal.removed.push(ModelRef {
            name: "a".into(),
            ..Default::default()
        });
        let merged = |messages| coalesce(messages).assignments.unwrap();

        let removed = merged(vec![partial(&["a", "b"]), removal.clone()]);
        assert_eq!(removed.models, partial(&["b"]).models);
        assert_eq!(removed.removed, removal.removed);

        let is_back = merged(vec![removal, partial(&["a"])]);
        assert_eq!(is_back.models, partial(&["a"]).models);
    }

    #[test]
    fn changes_add_up_and_a_whole_state_replaces_all_before_it() {
        let admin_op = ConnectResponse {
            errand: Some(Errand::default()),
            ..Default::default()
        };
        let merged = coalesce(vec![
            partial(&["a"]),
            admin_op.clone(),
            partial(&["b", "a"]),
            admin_op,
        ]);
        assert_eq!(merged.assignments, Some(partial(&["a", "b", "a"])));
        assert_eq!(merged.admin_ops.len(), 2);

        let merged = coalesce(vec![partial(&["a"]), whole(&["b"]), partial(&["c"])]);
        assert_eq!(merged.assignments, Some(whole(&["b", "c"])));
    }
}
