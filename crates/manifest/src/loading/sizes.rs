//! The listing of a model that is being checked.

use std::collections::BTreeMap;

/// A model's paths, each with its size.
pub type Sizes<'a> = BTreeMap<&'a str, u64>;

pub fn starting_with<'a>(files: &'a Sizes<'a>, start: &'a str) -> impl Iterator<Item = &'a str> {
    files
        .range(start..)
        .map(|(path, _)| *path)
        .take_while(move |path| path.starts_with(start))
}
