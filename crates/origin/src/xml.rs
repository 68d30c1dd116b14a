//! Parses an origin's XML within a limit.

use std::num::NonZero;

use serde::de::DeserializeOwned;

/// Parses XML. Elements that are out of order are buffered, so their number has a limit.
pub fn from_xml<T: DeserializeOwned>(content: &[u8]) -> Result<T, quick_xml::DeError> {
    let mut deserializer = quick_xml::de::Deserializer::from_reader(content);
    deserializer.event_buffer_size(NonZero::new(50_000));
    T::deserialize(&mut deserializer)
}
