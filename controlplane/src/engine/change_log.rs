//! Remembers when each assignment last changed, so that a stream sends only those that have.

use std::collections::BTreeMap;

use modelcache_manifest::ModelKey;

/// Changes are numbered in order.
#[derive(Default)]
pub struct ChangeLog {
    latest: u64,
    last_withdrawal: u64,
    changed_at: BTreeMap<ModelKey, u64>,
}

/// How far one stream has read.
#[derive(Default)]
pub struct Cursor(Option<u64>);

impl ChangeLog {
    pub fn note_change(&mut self, key: &ModelKey) {
        self.latest += 1;
        self.changed_at.insert(key.clone(), self.latest);
    }

    /// Notes that the model is no longer assigned to some nodes.
    pub fn note_withdrawal(&mut self, key: &ModelKey) {
        self.latest += 1;
        self.last_withdrawal = self.latest;
        self.changed_at.remove(key);
    }

    /// Returns the models that have changed since the cursor, and moves that to the end. `None`
    /// means that the stream must send the whole state, since a partial one cannot withdraw.
    pub fn changes(&self, cursor: &mut Cursor) -> Option<Vec<ModelKey>> {
        let read_up_to = cursor.0.replace(self.latest)?;
        if read_up_to < self.last_withdrawal {
            return None;
        }
        let changed = self
            .changed_at
            .iter()
            .filter(|(_, number)| **number > read_up_to);
        Some(changed.map(|(key, _)| key.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_gets_each_change_once_and_the_whole_at_first_and_after_a_withdrawal() {
        let a = ModelKey::parse("", "a").unwrap();
        let b = ModelKey::parse("", "b").unwrap();
        let mut log = ChangeLog::default();
        let mut quick = Cursor::default();
        let mut slow = Cursor::default();
        log.note_change(&a);
        assert_eq!(log.changes(&mut quick), None);
        assert_eq!(log.changes(&mut slow), None);

        log.note_change(&b);
        assert_eq!(log.changes(&mut quick), Some(vec![b.clone()]));
        log.note_change(&a);
        assert_eq!(log.changes(&mut quick), Some(vec![a.clone()]));
        assert_eq!(log.changes(&mut slow), Some(vec![a.clone(), b.clone()]));

        log.note_withdrawal(&a);
        log.note_change(&b);
        assert_eq!(log.changes(&mut quick), None);
        assert_eq!(log.changes(&mut quick), Some(vec![]));
    }
}
