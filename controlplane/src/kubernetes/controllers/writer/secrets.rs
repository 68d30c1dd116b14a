//! Reads the Secrets of the models that need their writer. Secrets are not watched, so these are
//! read again every few seconds.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use modelcache_manifest::{Error, ModelKey, Reason, Result};

use crate::{
    kubernetes::{api, settings::Settings},
    model::Model,
};

const READ_INTERVAL: Duration = Duration::from_secs(3);

pub struct WriterSecrets {
    client: Client,
    settings: Settings,
    known: HashMap<ModelKey, Arc<Mutex<Reading>>>,
}

#[derive(Clone, PartialEq)]
struct SecretId {
    namespace: String,
    /// It is `None` for a model that names no Secret.
    name: Option<String>,
}

struct Reading {
    id: SecretId,
    tried_at: Option<Instant>,
    secret: Option<Arc<Result<Secret>>>,
}

impl WriterSecrets {
    pub fn new(client: Client, settings: Settings) -> Self {
        Self {
            client,
            settings,
            known: HashMap::new(),
        }
    }

    /// Returns `None` until the Secret has been read.
    pub fn get(&self, model: &Model) -> Option<Arc<Result<Secret>>> {
        let reading = self.known.get(&model.key)?.lock().unwrap();
        reading
            .secret
            .clone()
            .filter(|_| reading.id == self.id_of(model))
    }

    /// Returns the call that reads the model's Secret, if that is due.
    pub fn refresh(&mut self, model: &Model) -> Option<BoxFuture<'static, ()>> {
        let id = self.id_of(model);
        self.known
            .retain(|key, reading| *key != model.key || reading.lock().unwrap().id == id);
        let unread = Reading {
            id: id.clone(),
            tried_at: None,
            secret: None,
        };
        let reading = self.known.entry(model.key.clone());
        let reading = reading
            .or_insert_with(|| Arc::new(Mutex::new(unread)))
            .clone();
        let tried_at = reading.lock().unwrap().tried_at;
        if tried_at.is_some_and(|time| time.elapsed() < READ_INTERVAL) {
            return None;
        }

        let client = self.client.clone();
        let call = async move {
            let secret = read(client, &id).await;
            let mut reading = reading.lock().unwrap();
            reading.tried_at = Some(Instant::now());
            // The earlier reading stays, since a passing failure must not cancel a run.
            if !secret
                .as_ref()
                .is_err_and(|error| error.reason.is_transient())
            {
                reading.secret = Some(Arc::new(secret));
            }
        };
        Some(call.boxed())
    }

    pub fn forget(&mut self, model: &ModelKey) {
        self.known.remove(model);
    }

    fn id_of(&self, model: &Model) -> SecretId {
        SecretId {
            namespace: self.settings.credentials_namespace(&model.key).into(),
            name: model.spec.secret.clone(),
        }
    }
}

async fn read(client: Client, id: &SecretId) -> Result<Secret> {
    let SecretId {
        namespace,
        name: Some(name),
    } = id
    else {
        return Ok(Secret::default());
    };
    let secrets = Api::namespaced(client, namespace);
    api::call("read the Secret", secrets.get_opt(name))
        .await?
        .ok_or_else(|| {
            let message =
                format!("there is no Secret {namespace}/{name}; create it, or fix secretRef");
            Error::new(Reason::SecretUnusable, message)
        })
}
