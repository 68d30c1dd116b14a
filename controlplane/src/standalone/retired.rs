//! The revisions that have been removed from the state on purpose. A node that comes back with one
//! of these drops it. A node that comes with any other unknown revision shows that state was lost.

use std::{collections::HashMap, fmt::Write};

use modelcache_manifest::{ModelKey, PinId};

/// A node that was away for more removals than this has its old copies reported as unknown.
const MAX_RETIRED: usize = 100_000;

type RevisionId = (ModelKey, PinId);

#[derive(Default)]
pub struct Retired {
    /// Each has the number of its line in the log.
    revisions: HashMap<RevisionId, usize>,
    lines: usize,
}

fn parse_line(line: &str) -> Option<(&str, RevisionId)> {
    let [verb, model, pin] = *line.split(' ').collect::<Vec<_>>() else {
        return None;
    };
    let (namespace, name) = model.split_once('/')?;
    Some((
        verb,
        (ModelKey::parse(namespace, name).ok()?, pin.parse().ok()?),
    ))
}

impl Retired {
    /// A damaged line is skipped. Of a long log, only the latest revisions are kept.
    pub fn parse(log: &str) -> Self {
        let mut retired = Self::default();
        for (verb, revision) in log.lines().filter_map(parse_line) {
            retired.set(revision, verb == "retire");
        }
        retired.forget_oldest();
        retired
    }

    pub fn contains(&self, model: &ModelKey, pin: PinId) -> bool {
        self.revisions.contains_key(&(model.clone(), pin))
    }

    /// Returns the line to add to the log, unless nothing has changed.
    pub fn set(&mut self, revision: RevisionId, is_retired: bool) -> Option<String> {
        if self.revisions.contains_key(&revision) == is_retired {
            return None;
        }
        let verb = if is_retired { "retire" } else { "revive" };
        let line = format!("{verb} {} {}\n", revision.0, revision.1);
        self.lines += 1;
        if is_retired {
            self.revisions.insert(revision, self.lines);
        } else {
            self.revisions.remove(&revision);
        }
        if self.lines.is_multiple_of(MAX_RETIRED) {
            self.forget_oldest();
        }
        Some(line)
    }

    fn forget_oldest(&mut self) {
        let oldest_kept = self.lines.saturating_sub(MAX_RETIRED);
        self.revisions.retain(|_, line| *line > oldest_kept);
    }

    /// The shortest log that gives the same revisions.
    pub fn to_log(&self) -> String {
        let mut revisions: Vec<_> = self.revisions.iter().collect();
        revisions.sort_by_key(|(_, line)| **line);
        revisions
            .iter()
            .fold(String::new(), |mut log, ((model, pin), _)| {
                let _ = writeln!(log, "retire {model} {pin}");
                log
            })
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Digest;

    use super::*;

    #[test]
    fn the_log_gives_the_same_revisions_whatever_damage_lies_between_its_lines() {
        let model = ModelKey::parse("team", "m").unwrap();
        let pin = |byte| PinId(Digest([byte; 32]));
        let mut retired = Retired::default();
        let changes = [(1, true), (2, true), (2, true), (1, false), (3, false)];
        let lines =
            changes.map(|(byte, is_retired)| retired.set((model.clone(), pin(byte)), is_retired));
        let lines: Vec<_> = lines.into_iter().flatten().collect();
        assert_eq!(lines.len(), 3);

        for log in [lines.join("retire team/m 0\0\n"), retired.to_log()] {
            let parsed = Retired::parse(&log);
            assert_eq!(
                [1, 2, 3].map(|byte| parsed.contains(&model, pin(byte))),
                [false, true, false]
            );
        }
    }
}
