//! Reads the Secrets of the models that need their writer. Secrets are not watched, so these are
//! read again every few seconds.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use modelcache_manifest::{Error, Reason, Result};

use crate::{
    engine::entry::ModelSnapshot,
    kubernetes::{api, settings::Settings},
    model::Model,
};

const READ_INTERVAL: Duration = Duration::from_secs(3);

pub struct WriterSecrets {
    client: Client,
    settings: Settings,
    known: HashMap<SecretId, Reading>,
}

#[derive(PartialEq, Eq, Hash)]
struct SecretId {
    namespace: String,
    /// It is `None` for a model that names no Secret.
    name: Option<String>,
}

struct Reading {
    at: Instant,
    secret: Result<Secret>,
}

fn needs_writer(snapshot: &ModelSnapshot) -> bool {
    let is_everywhere = snapshot.status.ready_nodes == snapshot.status.desired_nodes;
    snapshot.model.spec.writer.is_some()
        && (snapshot.assignment.writing.is_some() || !is_everywhere)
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
    pub fn get(&self, model: &Model) -> Option<&Result<Secret>> {
        self.known
            .get(&self.id_of(model))
            .map(|reading| &reading.secret)
    }

    /// Reads the Secrets that are due, and forgets those that no model needs.
    pub async fn refresh(&mut self, models: &[Arc<ModelSnapshot>]) {
        let mut earlier = std::mem::take(&mut self.known);
        for snapshot in models.iter().filter(|snapshot| needs_writer(snapshot)) {
            let id = self.id_of(&snapshot.model);
            if self.known.contains_key(&id) {
                continue;
            }
            let mut reading = earlier.remove(&id);
            if reading
                .as_ref()
                .is_none_or(|reading| reading.at.elapsed() >= READ_INTERVAL)
            {
                match self.read(&id).await {
                    // The earlier reading stays, since a passing failure must not cancel a run.
                    Err(error) if error.reason.is_transient() => {}
                    secret => {
                        reading = Some(Reading {
                            at: Instant::now(),
                            secret,
                        })
                    }
                }
            }
            if let Some(reading) = reading {
                self.known.insert(id, reading);
            }
        }
    }

    fn id_of(&self, model: &Model) -> SecretId {
        SecretId {
            namespace: self.settings.credentials_namespace(&model.key).into(),
            name: model.spec.secret.clone(),
        }
    }

    async fn read(&self, id: &SecretId) -> Result<Secret> {
        let SecretId {
            namespace,
            name: Some(name),
        } = id
        else {
            return Ok(Secret::default());
        };
        let secrets = Api::namespaced(self.client.clone(), namespace);
        api::call("read the Secret", secrets.get_opt(name))
            .await?
            .ok_or_else(|| {
                let message =
                    format!("there is no Secret {namespace}/{name}; create it, or fix secretRef");
                Error::new(Reason::SecretUnusable, message)
            })
    }
}
