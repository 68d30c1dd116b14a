//! The engine's durable storage in Kubernetes.
//!
//! A model's status is written to its resource, which may also be a CompileCache. Its manifests
//! (pins and seals) are written to ConfigMaps in our own namespace, where tenants cannot change
//! them.
//!
//! A large manifest is split over several ConfigMaps. The first of them, the *head*, is written
//! last, so a manifest exists once its head does and a crash cannot leave a partial one.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, ObjectReference},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PostParams},
};
use modelcache_manifest::{Digest, Error, PinId, Reason, Result, VolumeSource};
use modelcache_origin::Credentials;
use tokio::sync::Semaphore;

use super::{
    api,
    crds::{
        compile_cache::{CompileCache, CompileCacheStatus},
        model::{CachedModel, ClusterCachedModel},
        model_status::CachedModelStatus,
    },
    credentials::CredentialResolver,
    events,
    names::{MANAGED_BY, MODEL, MODEL_UID, PARTS, PIN, PRODUCT},
    settings::Settings,
    volume_reader::VolumeReader,
};
use crate::{
    model::{Model, Status},
    storage::{Manifest, Storage},
};

/// The size of one part of a manifest. A ConfigMap can hold at most 1 MiB.
const PART_BYTES: usize = 900 << 10;
/// The key in a ConfigMap under which its part is stored.
const PART_KEY: &str = "part";
/// An annotation that holds the SHA-256 of the whole manifest.
const DIGEST: &str = "modelcache.dev/sha256";

/// Every model has a task of its own, and each call to the API server takes a connection.
const CALLS_AT_ONCE: usize = 16;

pub struct ClusterStorage {
    client: Client,
    namespace: String,
    credential_resolver: CredentialResolver,
    volume_reader: VolumeReader,
    status_slots: Arc<Semaphore>,
    /// Manifests never queue behind statuses, since a call of each of the model's nodes may wait.
    manifest_slots: Semaphore,
}

/// Returns the name of the ConfigMap that holds a manifest's first part.
pub fn head_name(model: &Model, manifest: Manifest) -> String {
    let hash = Digest::of_fields([&model.uid, &manifest.pin().to_string()]).prefix(20);
    format!("modelcache-{}-{hash}", manifest.kind())
}

/// Returns the name of the ConfigMap that holds a later part. The name includes the digest of the
/// content, so that the parts of two attempts cannot mix.
fn part_name(head: &str, digest: Digest, index: usize) -> String {
    format!("{head}-{}-{index}", digest.prefix(12))
}

/// Returns the value of the label [`PIN`]. A whole pin is too long for a label.
fn pin_label(pin: PinId) -> String {
    pin.0.prefix(40)
}

/// Returns the labels and annotations that all ConfigMaps of a manifest have.
fn manifest_metadata(
    model: &Model,
    manifest: Manifest,
    digest: Digest,
    part_count: usize,
) -> ObjectMeta {
    let labels = BTreeMap::from([
        (MANAGED_BY.to_owned(), PRODUCT.to_owned()),
        (MODEL_UID.to_owned(), model.uid.clone()),
        (PIN.to_owned(), pin_label(manifest.pin())),
    ]);
    let annotations = BTreeMap::from([
        (MODEL.to_owned(), model.key.to_string()),
        (PARTS.to_owned(), part_count.to_string()),
        (DIGEST.to_owned(), digest.to_string()),
    ]);
    ObjectMeta {
        labels: Some(labels),
        annotations: Some(annotations),
        ..ObjectMeta::default()
    }
}

fn parse_annotation<T: FromStr>(config_map: &ConfigMap, name: &str) -> Option<T> {
    config_map.annotations().get(name)?.parse().ok()
}

fn into_part(config_map: ConfigMap) -> Option<Vec<u8>> {
    let part = config_map.binary_data?.remove(PART_KEY)?;
    Some(part.0)
}

/// Applies a model's status, and returns a reference to the model for events.
async fn write_status<K>(
    models: Api<K>,
    model: &Model,
    status: &impl serde::Serialize,
) -> Result<ObjectReference>
where
    K: Resource<DynamicType = ()> + serde::de::DeserializeOwned,
{
    let key = &model.key;
    let name = key.compile_cache_name().unwrap_or(key.name.as_str());
    let params = api::apply_params();
    let patch = Patch::Apply(api::status_patch::<K>(&model.uid, status));
    let object = api::call(
        "write the status",
        models.patch_status(name, &params, &patch),
    )
    .await?;
    Ok(object.object_ref(&()))
}

async fn read_config_map(
    config_maps: &Api<ConfigMap>,
    slots: &Semaphore,
    name: &str,
) -> Result<Option<ConfigMap>> {
    let _slot = slots.acquire().await;
    api::call("read a manifest", config_maps.get_opt(name)).await
}

/// Each call to the API server takes one of `slots`.
pub async fn read_manifest(
    config_maps: &Api<ConfigMap>,
    slots: &Semaphore,
    model: &Model,
    manifest: Manifest,
) -> Result<Vec<u8>> {
    let name = head_name(model, manifest);
    let lost = || {
        let message = format!(
            "the ConfigMap {}/{name} is missing or damaged; refresh the model",
            config_maps.namespace().unwrap_or_default()
        );
        Error::new(Reason::ManifestLost, message)
    };

    let head = read_config_map(config_maps, slots, &name)
        .await?
        .ok_or_else(lost)?;
    let part_count: usize = parse_annotation(&head, PARTS).ok_or_else(lost)?;
    let digest: Digest = parse_annotation(&head, DIGEST).ok_or_else(lost)?;

    let mut content = into_part(head).ok_or_else(lost)?;
    for index in 1..part_count {
        let config_map =
            read_config_map(config_maps, slots, &part_name(&name, digest, index)).await?;
        let part = config_map.and_then(into_part).ok_or_else(lost)?;
        content.extend(part);
    }

    if Digest::of(&content) != digest {
        return Err(lost());
    }
    Ok(content)
}

impl ClusterStorage {
    pub fn new(client: Client, settings: &Settings) -> Self {
        Self {
            namespace: settings.namespace.clone(),
            credential_resolver: CredentialResolver::new(client.clone(), settings.clone()),
            volume_reader: VolumeReader {
                client: client.clone(),
                settings: settings.clone(),
            },
            client,
            status_slots: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            manifest_slots: Semaphore::new(CALLS_AT_ONCE),
        }
    }

    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

#[async_trait::async_trait]
impl Storage for ClusterStorage {
    async fn save_status(&self, model: &Model, previous: &Status, status: &Status) -> Result<()> {
        let slot = self.status_slots.clone().acquire_owned().await;
        let client = self.client.clone();
        let namespace = model.key.namespace.as_str();
        if model.key.is_compile_cache() {
            // Its conditions get no events, since they ask nothing of a person.
            let caches = Api::<CompileCache>::namespaced(client, namespace);
            write_status(caches, model, &CompileCacheStatus::new(model, status)).await?;
            return Ok(());
        }

        let resource_status = CachedModelStatus::new(model, status);
        let object = if model.key.is_cluster_wide() {
            let models = Api::<ClusterCachedModel>::all(client.clone());
            write_status(models, model, &resource_status).await?
        } else {
            let models = Api::<CachedModel>::namespaced(client.clone(), namespace);
            write_status(models, model, &resource_status).await?
        };

        let changes = events::for_changes(&previous.conditions, &status.conditions);
        tokio::spawn(async move {
            events::publish(&client, &object, &changes).await;
            drop(slot);
        });
        Ok(())
    }

    fn has_status_backlog(&self) -> bool {
        self.status_slots.available_permits() == 0
    }

    async fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let head = head_name(model, manifest);
        let digest = Digest::of(&content);
        let parts = content.chunks(PART_BYTES);
        let metadata = manifest_metadata(model, manifest, digest, parts.len());
        let config_maps = self.config_maps();
        let params = PostParams::default();

        // The parts are written in reverse order, so that the head is last.
        for (index, part) in parts.enumerate().rev() {
            let is_head = index == 0;
            let name = if is_head {
                head.clone()
            } else {
                part_name(&head, digest, index)
            };
            let config_map = ConfigMap {
                metadata: ObjectMeta {
                    name: Some(name),
                    ..metadata.clone()
                },
                binary_data: Some([(PART_KEY.into(), ByteString(part.into()))].into()),
                immutable: Some(true),
                data: None,
            };

            let slot = self.manifest_slots.acquire().await;
            let created = api::with_timeout(config_maps.create(&params, &config_map)).await;
            drop(slot);
            match created {
                Ok(_) => {}
                Err(error) if api::status_code(&error) != Some(409) => {
                    return Err(api::describe("store a manifest", &error));
                }
                // The manifest already exists, and the stored content wins.
                Err(_) if is_head => return self.read_manifest(model, manifest).await,
                // An earlier attempt has already written this part.
                Err(_) => {}
            }
        }
        Ok(content)
    }

    async fn replace_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<()> {
        // The ConfigMaps are immutable, so those whose names the new content needs are deleted.
        let head = head_name(model, manifest);
        let digest = Digest::of(&content);
        let parts =
            (1..content.len().div_ceil(PART_BYTES)).map(|index| part_name(&head, digest, index));
        let config_maps = self.config_maps();
        let params = DeleteParams::default();
        for name in [head.clone()].into_iter().chain(parts) {
            let _slot = self.manifest_slots.acquire().await;
            match api::with_timeout(config_maps.delete(&name, &params)).await {
                Err(error) if api::status_code(&error) != Some(404) => {
                    return Err(api::describe("replace a manifest", &error));
                }
                _ => {}
            }
        }
        self.create_manifest(model, manifest, content).await?;
        Ok(())
    }

    async fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>> {
        read_manifest(&self.config_maps(), &self.manifest_slots, model, manifest).await
    }

    async fn remove_manifests(&self, model: &Model, pin: PinId) -> Result<()> {
        let selector = format!("{MODEL_UID}={},{PIN}={}", model.uid, pin_label(pin));
        let selected = ListParams::default().labels(&selector);
        let config_maps = self.config_maps();
        let params = DeleteParams::default();
        let _slot = self.manifest_slots.acquire().await;
        api::call(
            "remove a manifest",
            config_maps.delete_collection(&params, &selected),
        )
        .await?;
        Ok(())
    }

    async fn credentials(&self, model: &Model) -> Result<Credentials> {
        self.credential_resolver.credentials(model).await
    }

    fn default_credentials(&self) -> Option<Credentials> {
        Some(self.credential_resolver.defaults())
    }

    async fn read_volume(&self, model: &Model, volume: &VolumeSource) -> Error {
        let (Ok(status) | Err(status)) = self.volume_reader.read(model, volume).await;
        status
    }

    fn credentials_hint(&self, model: &Model) -> Option<String> {
        Some(self.credential_resolver.hint(model))
    }
}
