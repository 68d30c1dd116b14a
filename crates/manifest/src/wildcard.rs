//! Matches one name against one pattern, and counts the steps that it takes.
//!
//! Matching is done here and not by a crate for two reasons. A tenant chooses both sides, so the
//! work must end at a limit. And a pattern is used as text, since its compiled form is some thirty
//! times larger.

/// The steps were used up before the answer was known.
#[derive(Debug, PartialEq)]
pub struct OutOfSteps;

/// A pattern in the stored form of a [`crate::Selection`].
pub struct Wildcard<'a> {
    pub text: &'a str,
    /// The plain text after the last wildcard. It rules out most names in one comparison.
    ending: &'a str,
}

impl<'a> Wildcard<'a> {
    pub fn new(text: &'a str) -> Self {
        let ending = text.rsplit(['*', '?', ']']).next().unwrap_or_default();
        Self { text, ending }
    }

    /// Takes one of `steps` for each byte of the pattern that it compares.
    pub fn matches(&self, name: &str, steps: &mut u64) -> Result<bool, OutOfSteps> {
        let mut spend = |bytes: usize| {
            *steps = steps.checked_sub(bytes as u64).ok_or(OutOfSteps)?;
            Ok(())
        };
        spend(1)?;
        if !name.ends_with(self.ending) {
            return Ok(false);
        }

        let mut pattern = self.text;
        let mut name = name.chars();
        // What follows the latest `*`, and the part of the name that this `*` has not taken.
        let mut after_star = None;
        loop {
            if let Some(rest) = pattern.strip_prefix('*') {
                if rest.is_empty() {
                    return Ok(true);
                }
                pattern = rest;
                after_star = Some((pattern, name.clone()));
                continue;
            }
            let Some(character) = name.next() else {
                return Ok(pattern.is_empty());
            };

            let (is_match, rest) = match_first(pattern, character);
            spend(1.max(pattern.len() - rest.len()))?;
            if is_match {
                pattern = rest;
                continue;
            }

            let Some((retried_pattern, untaken)) = &mut after_star else {
                return Ok(false);
            };
            untaken.next();
            pattern = retried_pattern;
            name = untaken.clone();
        }
    }
}

/// Compares a character with the pattern's first element. Also returns the elements after that.
fn match_first(pattern: &str, character: char) -> (bool, &str) {
    let mut elements = pattern.chars();
    match elements.next() {
        None => (false, ""),
        Some('?') => (true, elements.as_str()),
        Some('[') => match_set(elements.as_str(), character),
        Some(plain) => (plain == character, elements.as_str()),
    }
}

/// `set` starts after the `[`. Its first member may be a `]`.
fn match_set(set: &str, character: char) -> (bool, &str) {
    let is_negated = set.starts_with('!');
    let mut members = set[usize::from(is_negated)..].chars();
    let mut is_member = false;
    while let Some(low) = members.next() {
        let mut high = low;
        let mut ahead = members.clone();
        if let (Some('-'), Some(end)) = (ahead.next(), ahead.next())
            && end != ']'
        {
            high = end;
            members = ahead;
        }
        is_member |= (low..=high).contains(&character);

        if let Some(rest) = members.as_str().strip_prefix(']') {
            return (is_member != is_negated, rest);
        }
    }
    (false, "")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Selection;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..crate::seeded() })]

        /// Release 0.1.0 matched with the glob crate, and a stored selection keeps its meaning.
        #[test]
        fn it_agrees_with_the_glob_crate(
            pattern in r"([abé*?/\[\]!-]|\[!?[abé\]*-]{1,3}\]){1,5}",
            name in r"[abé/\[\]!*-]{0,5}",
        ) {
            let stored = &Selection::new(&[pattern], &[]).unwrap().include()[0];
            let expected = glob::Pattern::new(stored).unwrap().matches(&name);
            let mut steps = u64::MAX;
            prop_assert_eq!(Wildcard::new(stored).matches(&name, &mut steps), Ok(expected));
        }
    }
}
