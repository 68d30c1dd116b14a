//! Status goes into the CachedModel, and pins and seals into ConfigMaps of our own namespace, out of tenants' reach.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, ObjectReference},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PostParams},
};
use modelcache_manifest::{Digest, Error, PinId, Reason, Result};
use modelcache_origin::Credentials;

use super::{
    api,
    crds::model::{CachedModel, CachedModelStatus, ClusterCachedModel},
    credentials::CredentialResolver,
    names::{MANAGED_BY, MODEL, MODEL_UID, PARTS, PIN, PRODUCT},
};
use crate::{
    model::{Model, Status},
    storage::{Manifest, Storage},
};

/// A ConfigMap holds 1 MiB.
const PART_BYTES: usize = 900 << 10;
const PART: &str = "part";
const DIGEST: &str = "modelcache.dev/sha256";

pub struct ClusterStorage {
    pub client: Client,
    pub namespace: String,
    pub credential_resolver: CredentialResolver,
}

/// The head holds the first part, and is written last: a manifest exists once its head does.
fn head_name(model: &Model, manifest: Manifest) -> String {
    format!(
        "modelcache-{}-{}",
        manifest.kind(),
        Digest::of_fields([&model.uid, &manifest.pin().to_string()]).prefix(20)
    )
}

/// Named by the content, so that the parts of two attempts cannot mix.
fn part_name(head: &str, digest: Digest, index: usize) -> String {
    format!("{head}-{}-{index}", digest.prefix(12))
}

async fn write_status<K>(
    models: Api<K>,
    model: &Model,
    status: &CachedModelStatus,
) -> Result<ObjectReference>
where
    K: Resource<DynamicType = ()> + serde::de::DeserializeOwned,
{
    let name = model.key.name.as_str();
    let patch = Patch::Apply(api::status_patch::<K>(&model.uid, status));
    Ok(api::call(
        "write the status",
        models.patch_status(name, &api::applying(), &patch),
    )
    .await?
    .object_ref(&()))
}

impl ClusterStorage {
    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

#[async_trait::async_trait]
impl Storage for ClusterStorage {
    async fn save_status(&self, model: &Model, previous: &Status, status: &Status) -> Result<()> {
        let client = self.client.clone();
        let written = CachedModelStatus::new(model, status);
        let object = match model.key.is_cluster_wide() {
            true => {
                write_status::<ClusterCachedModel>(Api::all(client.clone()), model, &written)
                    .await?
            }
            false => {
                write_status::<CachedModel>(
                    Api::namespaced(client.clone(), model.key.namespace.as_str()),
                    model,
                    &written,
                )
                .await?
            }
        };
        let events = super::events::for_changes(&previous.conditions, &status.conditions);
        tokio::spawn(async move { super::events::publish(&client, &object, &events).await });
        Ok(())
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
        let text = |pairs: [(&str, String); 3]| {
            Some(BTreeMap::from(
                pairs.map(|(name, value)| (name.to_owned(), value)),
            ))
        };
        let metadata = ObjectMeta {
            labels: text([
                (MANAGED_BY, PRODUCT.into()),
                (MODEL_UID, model.uid.clone()),
                (PIN, manifest.pin().0.prefix(40)),
            ]),
            annotations: text([
                (MODEL, model.key.to_string()),
                (PARTS, parts.len().to_string()),
                (DIGEST, digest.to_string()),
            ]),
            ..ObjectMeta::default()
        };
        for (index, part) in parts.enumerate().rev() {
            let name = if index == 0 {
                head.clone()
            } else {
                part_name(&head, digest, index)
            };
            let object = ConfigMap {
                metadata: ObjectMeta {
                    name: Some(name),
                    ..metadata.clone()
                },
                binary_data: Some([(PART.into(), ByteString(part.into()))].into()),
                immutable: Some(true),
                data: None,
            };
            match api::bounded(self.config_maps().create(&PostParams::default(), &object)).await {
                Err(error) if api::code(&error) != Some(409) => {
                    return Err(api::describe("store a manifest", &error));
                }
                Err(_) if index == 0 => return self.read_manifest(model, manifest).await,
                _ => {}
            }
        }
        Ok(content)
    }

    async fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>> {
        let name = head_name(model, manifest);
        let maps = self.config_maps();
        let lost = || {
            let message = format!(
                "the ConfigMap {}/{name} is missing or damaged; refresh the model",
                self.namespace
            );
            Error::new(Reason::ManifestLost, message)
        };
        let part_of = |object: ConfigMap| {
            object
                .binary_data
                .and_then(|mut data| data.remove(PART))
                .map(|it| it.0)
                .ok_or_else(lost)
        };
        let head = api::call("read a manifest", maps.get_opt(&name))
            .await?
            .ok_or_else(lost)?;
        let parts: usize = head
            .annotations()
            .get(PARTS)
            .and_then(|it| it.parse().ok())
            .ok_or_else(lost)?;
        let digest: Digest = head
            .annotations()
            .get(DIGEST)
            .and_then(|it| it.parse().ok())
            .ok_or_else(lost)?;
        let mut content = part_of(head)?;
        for index in 1..parts {
            let part = api::call(
                "read a manifest",
                maps.get_opt(&part_name(&name, digest, index)),
            )
            .await?;
            content.extend(part_of(part.ok_or_else(lost)?)?);
        }
        if Digest::of(&content) == digest {
            Ok(content)
        } else {
            Err(lost())
        }
    }

    async fn remove_manifests(&self, model: &Model, pin: PinId) -> Result<()> {
        let selected = ListParams::default().labels(&format!(
            "{MODEL_UID}={},{PIN}={}",
            model.uid,
            pin.0.prefix(40)
        ));
        api::call(
            "remove a manifest",
            self.config_maps()
                .delete_collection(&DeleteParams::default(), &selected),
        )
        .await
        .map(drop)
    }

    async fn credentials(&self, model: &Model) -> Result<Credentials> {
        self.credential_resolver.credentials(model).await
    }

    fn credentials_hint(&self, model: &Model) -> Option<String> {
        Some(self.credential_resolver.hint(model))
    }
}
