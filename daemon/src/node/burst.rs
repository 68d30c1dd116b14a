//! Joins the messages that have piled up, since each taking up of assignments costs a write to the disk.

use modelcache_proto::fleet::{ConnectResponse, Directions, Errand};

#[derive(Default)]
pub struct Burst {
    /// A model may be in it twice, and then the later counts.
    pub assignments: Option<ConnectResponse>,
    pub directions: Option<Directions>,
    pub errands: Vec<Errand>,
}

impl Burst {
    pub fn of(messages: Vec<ConnectResponse>) -> Self {
        let mut burst = Self::default();
        for mut message in messages {
            if message.directions.is_some() {
                burst.directions = message.directions;
            } else if let Some(errand) = message.errand {
                burst.errands.push(errand);
            } else {
                if let Some(mut earlier) = burst.assignments.take().filter(|_| message.is_partial) {
                    earlier.models.append(&mut message.models);
                    (message.models, message.is_partial) = (earlier.models, earlier.is_partial);
                }
                burst.assignments = Some(message);
            }
        }
        burst
    }
}

#[cfg(test)]
mod tests {
    use modelcache_proto::fleet::Assignment;

    use super::*;

    fn message(names: &[&str], is_partial: bool) -> ConnectResponse {
        let models = names.iter().map(|name| Assignment { name: (*name).into(), ..Default::default() }).collect();
        ConnectResponse { models, is_partial, ..Default::default() }
    }

    #[test]
    fn changes_add_up_and_a_whole_state_replaces_all_before_it() {
        let errand = ConnectResponse { errand: Some(Errand::default()), ..Default::default() };
        let burst = Burst::of(vec![message(&["a"], true), errand.clone(), message(&["b", "a"], true), errand]);
        assert_eq!((burst.assignments, burst.errands.len()), (Some(message(&["a", "b", "a"], true)), 2));

        let burst = Burst::of(vec![message(&["a"], true), message(&["b"], false), message(&["c"], true)]);
        assert_eq!(burst.assignments, Some(message(&["b", "c"], false)));
    }
}
