//! Deserializes an object without its `managedFields`, which are dropped before they are parsed.
//!
//! Anyone who writes an object can put a date or a depth of nesting in `managedFields` that our
//! parser refuses. One such object would fail every list that contains it, which would stop the
//! control plane for all tenants.

use std::{borrow::Cow, collections::BTreeMap};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::value::{RawValue, to_raw_value};

/// An object of the kind `K` that was read without its `managedFields`.
#[derive(Clone, Debug)]
pub struct Lean<K>(pub K);

/// The fields of a JSON object, with their values left unparsed.
type Fields = BTreeMap<String, Box<RawValue>>;

fn parse_without_managed_fields<K: DeserializeOwned>(mut object: Fields) -> serde_json::Result<K> {
    if let Some(metadata) = object.get_mut("metadata") {
        let mut fields: Fields = serde_json::from_str(metadata.get())?;
        fields.remove("managedFields");
        *metadata = to_raw_value(&fields)?;
    }
    serde_json::from_str(to_raw_value(&object)?.get())
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lean<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Fields::deserialize(deserializer)?;
        let object = parse_without_managed_fields(fields).map_err(D::Error::custom)?;
        Ok(Self(object))
    }
}

impl<K: Resource> Resource for Lean<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}
