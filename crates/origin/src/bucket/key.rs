//! The keys that sign requests to a bucket.

use std::{sync::Arc, time::Duration};

use object_store::{aws::AwsCredential, azure::AzureCredential};

#[derive(Clone)]
pub enum Key {
    Anonymous,
    Bearer(String),
    Aws(Arc<AwsCredential>),
    Azure {
        key: Arc<AzureCredential>,
        account: String,
    },
}

pub struct IssuedKey {
    pub key: Key,
    /// How long the key lasts, or `None` if it is not known to expire.
    pub lifetime: Option<Duration>,
}

impl IssuedKey {
    pub fn permanent(key: Key) -> Self {
        Self {
            key,
            lifetime: None,
        }
    }
}
