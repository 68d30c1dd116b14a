//! An object without its `managedFields`, which are dropped before they are parsed.
//!
//! Whoever writes an object can put a date or a depth there that our parser refuses. One such object would fail every
//! list that has it, and so stop the control plane for all tenants.

use std::{borrow::Cow, collections::BTreeMap};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::value::{RawValue, to_raw_value};

#[derive(Clone, Debug)]
pub struct Lean<K>(pub K);

type Fields = BTreeMap<String, Box<RawValue>>;

fn parse<K: DeserializeOwned>(mut object: Fields) -> serde_json::Result<K> {
    if let Some(metadata) = object.get_mut("metadata") {
        let mut fields: Fields = serde_json::from_str(metadata.get())?;
        fields.remove("managedFields");
        *metadata = to_raw_value(&fields)?;
    }
    serde_json::from_str(to_raw_value(&object)?.get())
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lean<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        parse(Fields::deserialize(from)?)
            .map(Self)
            .map_err(D::Error::custom)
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
