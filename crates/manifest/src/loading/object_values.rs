//! Reads the values of a JSON object one at a time. An index or a header may name millions of
//! tensors, and a map of them would take ten times the file's size.

use std::{fmt, io};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error, IgnoredAny, MapAccess, Visitor},
};

/// Keeps what is needed of the values.
pub trait Collector: Default {
    type Value: DeserializeOwned;

    fn collect(&mut self, value: Self::Value) -> io::Result<()>;
}

pub struct ObjectValues<C>(pub C);

impl<'de, C: Collector> Deserialize<'de> for ObjectValues<C> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(C::default()))
    }
}

impl<'de, C: Collector> Visitor<'de> for ObjectValues<C> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, value)) = map.next_entry()? {
            self.0.collect(value).map_err(A::Error::custom)?;
        }
        Ok(self)
    }
}
