//! Applies a [`Selection`] to the names of one source, within a limit of work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{
    Error, Result, Selection, loading, quoted,
    wildcard::{OutOfSteps, Wildcard},
};

/// Each name adds this many steps. That is enough for 512 patterns such as `*onnx*` on a name of
/// 90 bytes.
const STEPS_PER_NAME: u64 = 50_000;
/// The steps at the start, and the most that can be saved up. They take a fraction of a second.
const MAX_STEPS: u64 = 50_000_000;

pub struct Filter<'a> {
    include: Vec<Pattern<'a>>,
    exclude: Vec<Pattern<'a>>,
    steps_left: AtomicU64,
    excluded_weights: Option<String>,
}

struct Pattern<'a> {
    wildcard: Wildcard<'a>,
    has_matched: bool,
}

impl<'a> Filter<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        let patterns = |texts: &'a [String]| {
            let pattern = |text: &'a String| Pattern {
                wildcard: Wildcard::new(text),
                has_matched: false,
            };
            texts.iter().map(pattern).collect()
        };
        Self {
            include: patterns(&selection.include),
            exclude: patterns(&selection.exclude),
            steps_left: AtomicU64::new(MAX_STEPS),
            excluded_weights: None,
        }
    }

    pub fn selects(&self, path: &str) -> Result<bool> {
        with_steps(&self.steps_left, path, |name, steps| {
            let is_included = self.include.is_empty() || any_matches(&self.include, name, steps)?;
            Ok(is_included && !any_matches(&self.exclude, name, steps)?)
        })
    }

    pub fn excludes(&self, path: &str) -> Result<bool> {
        with_steps(&self.steps_left, path, |name, steps| {
            any_matches(&self.exclude, name, steps)
        })
    }

    /// Does what [`Self::selects`] does, and counts the path as one of the model's for
    /// [`Self::unmatched`] and [`Self::excluded_weights`].
    pub fn list(&mut self, path: &str) -> Result<bool> {
        let (is_included, is_excluded) = with_steps(&self.steps_left, path, |name, steps| {
            let is_included =
                self.include.is_empty() || mark_matching(&mut self.include, name, steps)?;
            Ok((is_included, mark_matching(&mut self.exclude, name, steps)?))
        })?;

        let is_first = self.excluded_weights().is_none_or(|first| path < first);
        if is_excluded && is_first && loading::is_weights(path) {
            self.excluded_weights = Some(path.into());
        }
        Ok(is_included && !is_excluded)
    }

    /// The patterns that match no listed path.
    pub fn unmatched(&self) -> Vec<String> {
        self.include
            .iter()
            .chain(&self.exclude)
            .filter(|pattern| !pattern.has_matched)
            .map(|pattern| pattern.wildcard.text.into())
            .collect()
    }

    /// The first listed weight file, by name, that `exclude` drops.
    pub fn excluded_weights(&self) -> Option<&str> {
        self.excluded_weights.as_deref()
    }
}

/// Runs `compare` on a path, with each backslash in it read as a slash. huggingface_hub does that
/// in both paths and patterns.
fn with_steps<T>(
    steps_left: &AtomicU64,
    path: &str,
    compare: impl FnOnce(&str, &mut u64) -> Result<T, OutOfSteps>,
) -> Result<T> {
    let mut steps = MAX_STEPS.min(steps_left.load(Relaxed) + STEPS_PER_NAME);
    let outcome = compare(&path.replace('\\', "/"), &mut steps);
    steps_left.store(steps, Relaxed);

    outcome.map_err(|OutOfSteps| {
        Error::invalid(format!(
            "the patterns take more than 50,000 comparisons for each name such as {}, which is \
             the limit; use fewer or shorter patterns",
            quoted(path)
        ))
    })
}

fn any_matches(patterns: &[Pattern], name: &str, steps: &mut u64) -> Result<bool, OutOfSteps> {
    for pattern in patterns {
        if pattern.wildcard.matches(name, steps)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Marks the patterns that match, and returns whether there is one.
fn mark_matching(
    patterns: &mut [Pattern],
    name: &str,
    steps: &mut u64,
) -> Result<bool, OutOfSteps> {
    let mut is_match = false;
    for pattern in patterns {
        let can_tell_more = !is_match || !pattern.has_matched;
        if can_tell_more && pattern.wildcard.matches(name, steps)? {
            pattern.has_matched = true;
            is_match = true;
        }
    }
    Ok(is_match)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reason;

    fn selection_of(pattern: impl Fn(usize) -> String) -> Selection {
        let patterns: Vec<_> = (0..256).map(pattern).collect();
        Selection::new(&patterns, &patterns).unwrap()
    }

    #[test]
    fn the_most_patterns_of_an_ordinary_kind_are_never_refused() {
        let selection = selection_of(|number| format!("*checkpoint-{number}x*"));
        let mut filter = Filter::new(&selection);
        for number in 0..3_000 {
            let name = format!("runs/2026/checkpoint-{number}/model-00001-of-00004.safetensors");
            assert_eq!(filter.list(&name), Ok(false));
        }
    }

    #[test]
    fn patterns_that_keep_matching_in_part_are_refused() {
        let selection = selection_of(|number| format!("*{}{number}*", "a".repeat(500)));
        let error = Filter::new(&selection)
            .selects(&"a".repeat(1000))
            .unwrap_err();
        assert_eq!(error.reason, Reason::InvalidSpec);
    }

    #[test]
    fn a_pattern_counts_as_matched_behind_another_that_matches() {
        let texts = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| text.to_string()));
        let selection = Selection::new(&texts(&["*", "a*", "z*"]), &texts(&["*.bin"])).unwrap();
        let mut filter = Filter::new(&selection);
        let selected = ["c.bin", "a.json", "b.bin"].map(|path| filter.list(path).unwrap());
        assert_eq!(selected, [false, true, false]);
        assert_eq!(filter.unmatched(), ["z*"]);
        assert_eq!(filter.excluded_weights(), Some("b.bin"));
    }
}
