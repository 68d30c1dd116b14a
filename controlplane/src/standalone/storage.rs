//! Keeps status and manifests in the state folder, and takes credentials from the environment.

use modelcache_manifest::{Error, PinId, Result, VolumeSource};
use modelcache_origin::Credentials;

use super::{Standalone, needs_kubernetes};
use crate::{
    model::{Model, Status},
    storage::{Manifest, Storage},
};

#[async_trait::async_trait]
impl Storage for Standalone {
    async fn save_status(&self, model: &Model, _: &Status, status: &Status) -> Result<()> {
        let model = model.clone();
        let status = status.clone();
        self.with_folder(move |folder| folder.save_status(&model, &status))
            .await
    }

    async fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.set_retired(vec![(model.key.clone(), manifest.pin())], false)
            .await;
        let model = model.clone();
        self.with_folder(move |folder| folder.create_manifest(&model, manifest, content))
            .await
    }

    async fn replace_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<()> {
        let model = model.clone();
        self.with_folder(move |folder| folder.replace_manifest(&model, manifest, &content))
            .await
    }

    async fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>> {
        let model = model.clone();
        self.with_folder(move |folder| folder.read_manifest(&model, manifest))
            .await
    }

    async fn remove_manifests(&self, model: &Model, pin: PinId) -> Result<()> {
        self.set_retired(vec![(model.key.clone(), pin)], true).await;
        let model = model.clone();
        self.with_folder(move |folder| {
            folder.remove_manifest(&model, Manifest::Seal(pin))?;
            folder.remove_manifest(&model, Manifest::Pin(pin))
        })
        .await
    }

    async fn credentials(&self, model: &Model) -> Result<Credentials> {
        Credentials::from_env(&model.spec.request()?.source).await
    }

    async fn read_volume(&self, _: &Model, _: &VolumeSource) -> Error {
        needs_kubernetes()
    }

    fn trusts_cache_folders(&self) -> bool {
        true
    }
}
