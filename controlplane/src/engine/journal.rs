//! Remembers which assignments have changed since when, so that a stream need not send the others again.

use std::collections::BTreeMap;

use modelcache_manifest::ModelKey;

#[derive(Default)]
pub struct Journal {
    latest: u64,
    last_withdrawal: u64,
    changed_at: BTreeMap<ModelKey, u64>,
}

/// How far one stream has read.
#[derive(Default)]
pub struct Bookmark(Option<u64>);

impl Journal {
    pub fn note_change(&mut self, key: &ModelKey) {
        self.latest += 1;
        self.changed_at.insert(key.clone(), self.latest);
    }

    /// Some nodes no longer have the model.
    pub fn note_withdrawal(&mut self, key: &ModelKey) {
        self.latest += 1;
        self.last_withdrawal = self.latest;
        self.changed_at.remove(key);
    }

    /// Moves the bookmark to the end. `None` means that only the whole state will do.
    pub fn changes(&self, bookmark: &mut Bookmark) -> Option<Vec<ModelKey>> {
        let read = bookmark
            .0
            .replace(self.latest)
            .filter(|read| *read >= self.last_withdrawal)?;
        Some(
            self.changed_at
                .iter()
                .filter(|(_, at)| **at > read)
                .map(|(key, _)| key.clone())
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_gets_each_change_once_and_the_whole_at_first_and_after_a_withdrawal() {
        let [a, b] = ["a", "b"].map(|name| ModelKey::parse("", name).unwrap());
        let mut journal = Journal::default();
        let [mut quick, mut slow] = <[Bookmark; 2]>::default();
        journal.note_change(&a);
        assert_eq!(
            [journal.changes(&mut quick), journal.changes(&mut slow)],
            [None, None]
        );

        journal.note_change(&b);
        assert_eq!(journal.changes(&mut quick), Some(vec![b.clone()]));
        journal.note_change(&a);
        assert_eq!(journal.changes(&mut quick), Some(vec![a.clone()]));
        assert_eq!(journal.changes(&mut slow), Some(vec![a.clone(), b.clone()]));

        journal.note_withdrawal(&a);
        journal.note_change(&b);
        assert_eq!(
            [journal.changes(&mut quick), journal.changes(&mut quick)],
            [None, Some(vec![])]
        );
    }
}
