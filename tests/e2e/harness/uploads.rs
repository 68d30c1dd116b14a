//! Folders to push, and the commands that send them.

use std::{fs, path::Path};

use super::{Content, Model, Process, Ran, Sandbox, Server, Value, eventually_some, json, text};

impl Sandbox {
    /// Writes the usual model into a folder, in place of any earlier one. The size seeds the
    /// weights.
    pub fn folder_with_model(&self, folder: &str, weight_bytes: usize) -> Model {
        let weights = Content::noise(weight_bytes as u64, weight_bytes);
        let config = r#"{"layers": 2}"#;
        self.write(
            &format!("{folder}/model.safetensors"),
            weights.read(0, weight_bytes),
        );
        for (name, content) in [
            ("config.json", config),
            ("sub/config.json", config),
            ("empty", ""),
        ] {
            self.write(&format!("{folder}/{name}"), content);
        }

        Model {
            weights,
            config: Content::new(config),
            commit: String::new(),
        }
    }

    /// Has the real huggingface_hub find a model's folder in a cache, with no network.
    pub fn find_with_hub_client(&self, hub_cache: &str, name: &str) -> Ran {
        let variables = [("HF_HUB_CACHE", hub_cache), ("HF_HUB_OFFLINE", "1")];
        self.spawn_with(&variables, "hf", &["download", "--quiet", name])
            .finish()
    }
}

impl Server<'_> {
    /// Starts a command against this control plane, with its report as JSON.
    pub fn begin_command(&self, args: &[&str]) -> Process {
        self.sandbox.spawn(
            &[
                args,
                &["--control-plane", &self.address, "--output", "json"],
            ]
            .concat(),
        )
    }

    pub fn command(&self, args: &[&str]) -> Ran {
        self.begin_command(args).finish()
    }

    /// Pushes the folder that has the model's name, and returns the report.
    #[track_caller]
    pub fn push(&self, name: &str, more: &[&str]) -> Value {
        self.command(&[&["push", name, "--name", name], more].concat())
            .succeeds()
            .json()
    }

    /// Waits until lookups on this daemon give the revision of a report, and returns its folder.
    #[track_caller]
    pub fn await_revision(&self, report: &Value) -> String {
        eventually_some("the node serves the revision", || {
            let answer =
                self.lookup(json!({ "name": report["name"], "namespace": report["namespace"] }));
            let is_served = answer["hit"] == true && answer["revision"] == report["revision"];
            is_served.then(|| text(&answer["path"]).into())
        })
    }
}

/// The bytes of the unfinished files in a cache folder that would be resumed.
pub fn resumable_bytes(cache: impl AsRef<Path>) -> u64 {
    let partials = fs::read_dir(cache.as_ref().join("partial"))
        .into_iter()
        .flatten()
        .flatten();
    let tables = partials.filter(|entry| entry.path().extension().is_some());
    // A table has 32 bytes for each piece of 2 MiB.
    tables
        .filter_map(|table| table.metadata().ok())
        .map(|table| table.len() / 32 * (2 << 20))
        .sum()
}
