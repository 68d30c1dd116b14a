//! Converts one KServe manifest to the corresponding modelcache resource. It does no I/O.

use modelcache_manifest::{Amount, Digest, Name, quoted};
use serde_json::{Map, Value, json};

use super::uri;

pub struct Converted {
    /// The new resource, or `None` if the manifest cannot be converted.
    pub object: Option<Value>,
    /// Notes for the user on what was not carried over, or needs a further step.
    pub notes: Vec<String>,
}

pub fn convert(manifest: &Value) -> Converted {
    let kind = text(&manifest["kind"]);
    let name = text(&manifest["metadata"]["name"]);
    let mut converter = Converter {
        unused_fields: manifest["spec"].as_object().cloned().unwrap_or_default(),
        notes: Vec::new(),
    };

    let label = format!("{} {}", kind.escape_debug(), quoted(&name));
    match converter.object(&kind, &name, &manifest["metadata"]) {
        Ok(object) => Converted {
            object: Some(object),
            notes: converter
                .notes
                .iter()
                .map(|note| format!("{label}: {note}"))
                .collect(),
        },
        Err(cause) => Converted {
            object: None,
            notes: vec![format!("{label}: left out, since {cause}")],
        },
    }
}

/// The state of one manifest's conversion. A method's error says why the manifest is left out.
struct Converter {
    /// The fields of KServe's spec. Each is removed when it is used, so that the notes can list the
    /// remaining ones.
    unused_fields: Map<String, Value>,
    notes: Vec<String>,
}

impl Converter {
    fn take(&mut self, field: &str) -> Value {
        self.unused_fields.remove(field).unwrap_or_default()
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    fn object(
        &mut self,
        old_kind: &str,
        old_name: &str,
        old_metadata: &Value,
    ) -> Result<Value, &'static str> {
        if old_name.is_empty() {
            return Err("it has no name");
        }
        let (kind, spec) = match old_kind {
            "LocalModelNodeGroup" => ("CacheNodeGroup", self.group_spec()?),
            "LocalModelNamespaceCache" => ("CachedModel", self.model_spec()?),
            "LocalModelCache" => ("ClusterCachedModel", self.cluster_model_spec()?),
            _ => return Err("it is of no kind that has a counterpart"),
        };
        for field in self.unused_fields.keys() {
            let note = format!("spec.{} is not carried over", field.escape_debug());
            self.notes.push(note);
        }

        let name = valid_name(old_name);
        if name.as_str() != old_name {
            self.note(format!(
                "it is named {name} now, since names must be DNS labels"
            ));
        }
        let is_namespaced = kind == "CachedModel";
        let metadata = convert_metadata(old_metadata, &name, is_namespaced);
        Ok(json!({
            "apiVersion": "modelcache.dev/v1alpha1",
            "kind": kind,
            "metadata": metadata,
            "spec": spec,
        }))
    }

    fn group_spec(&mut self) -> Result<Value, &'static str> {
        let volume = self.take("persistentVolumeSpec");
        let node_selector = &volume["nodeAffinity"]["required"];
        if !node_selector["nodeSelectorTerms"].is_array() {
            return Err(
                "persistentVolumeSpec.nodeAffinity.required does not say which nodes are in it",
            );
        }
        let mut spec = json!({
            "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": node_selector },
        });

        if let Some(path) = self.cache_path(&volume) {
            spec["storage"]["local"]["path"] = json!(path);
        }
        if let Some(limit) = self.storage_limit() {
            spec["storage"]["limit"] = json!(limit);
        }

        let tolerations = self.take("tolerations");
        if tolerations.is_null() {
            self.note("add tolerations if its nodes are tainted");
        } else {
            spec["tolerations"] = tolerations;
        }

        if !self.take("persistentVolumeClaimSpec").is_null() {
            self.note(
                "the volume's and the claim's other settings are not carried over, since we make \
                 our own",
            );
        }
        Ok(spec)
    }

    /// Returns a cache folder inside KServe's volume, if that volume is a folder on the node.
    fn cache_path(&mut self, volume: &Value) -> Option<String> {
        let mut volume_path = text(&volume["local"]["path"]);
        if volume_path.is_empty() {
            volume_path = text(&volume["hostPath"]["path"]);
        }
        if volume_path.is_empty() {
            self.note(
                "its volume is no folder of the node, so the cache goes in /var/lib/modelcache",
            );
            return None;
        }

        let path = format!("{}/modelcache", volume_path.trim_end_matches('/'));
        self.note(format!(
            "the cache goes in {}, beside KServe's files, which are fetched again and can then be \
             deleted",
            quoted(&path)
        ));
        Some(path)
    }

    fn storage_limit(&mut self) -> Option<String> {
        let limit = text(&self.take("storageLimit"));
        if limit.is_empty() {
            return None;
        }
        if limit.parse::<Amount>().is_err() {
            self.note(format!(
                "storageLimit {} is not a size, and is not carried over",
                quoted(&limit)
            ));
            return None;
        }
        Some(limit)
    }

    fn cluster_model_spec(&mut self) -> Result<Value, &'static str> {
        let mut spec = self.model_spec()?;
        spec["namespaceSelector"] = json!({});
        self.note(
            "it gets a claim in every namespace; narrow its namespaceSelector if that is too many",
        );
        Ok(spec)
    }

    fn model_spec(&mut self) -> Result<Value, &'static str> {
        let model_uri = text(&self.take("sourceModelUri"));
        let groups = self.node_groups();
        if model_uri.is_empty() || groups.is_empty() {
            return Err("it lacks sourceModelUri or nodeGroups");
        }

        let converted = uri::convert(&model_uri);
        self.notes.extend(converted.note);
        let mut spec = json!({ "source": converted.source, "nodeGroups": groups });
        if converted.unpack {
            spec["unpack"] = json!(true);
        }

        let account = text(&self.take("serviceAccountName"));
        if !account.is_empty() {
            let place = "in the model's namespace, or for a ClusterCachedModel in modelcache's own";
            self.note(format!(
                "the ServiceAccount {} must be {place}, with a Role that lets modelcache use it",
                quoted(&account)
            ));
            spec["serviceAccountName"] = json!(account);
        }

        if !self.take("storage").is_null() {
            self.note(
                "spec.storage is not carried over; put its keys and endpoint in a Secret, and name \
                 that in secretRef",
            );
        }
        if !self.take("modelSize").is_null() {
            self.note("modelSize is not carried over, since the origin tells the size");
        }
        Ok(spec)
    }

    /// Returns a model's groups. Early releases of KServe had one group, in `nodeGroup`.
    fn node_groups(&mut self) -> Vec<Name> {
        let mut values = Vec::new();
        for field in ["nodeGroups", "nodeGroup"] {
            match self.take(field) {
                Value::Array(items) => values.extend(items),
                single => values.push(single),
            }
        }
        values
            .iter()
            .map(text)
            .filter(|name| !name.is_empty())
            .map(|name| valid_name(&name))
            .collect()
    }
}

/// Copies the namespace, the labels and the annotations, except for kubectl's own annotations.
fn convert_metadata(old_metadata: &Value, name: &Name, is_namespaced: bool) -> Value {
    let mut metadata = json!({ "name": name });

    let namespace = text(&old_metadata["namespace"]);
    if is_namespaced && !namespace.is_empty() {
        metadata["namespace"] = json!(namespace);
    }
    if let Some(labels) = old_metadata["labels"].as_object() {
        metadata["labels"] = labels
            .iter()
            .map(|(key, value)| (key.clone(), text(value)))
            .collect();
    }
    if let Some(annotations) = old_metadata["annotations"].as_object() {
        for (key, value) in annotations {
            if !key.starts_with("kubectl.kubernetes.io/") {
                metadata["annotations"][key] = json!(text(value));
            }
        }
    }
    metadata
}

/// Returns any value as text: a string is trimmed, null is empty, and the rest is written as JSON.
fn text(value: &Value) -> String {
    match value {
        Value::String(string) => string.trim().to_owned(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Returns the name itself if it is a DNS label. Otherwise it derives one, with a short hash that
/// keeps similar names apart.
fn valid_name(name: &str) -> Name {
    name.parse()
        .unwrap_or_else(|_| Name::slug(name, &Digest::of(name).prefix(4)))
}
