//! One of KServe's objects as one of ours. No I/O.

use modelcache_manifest::{Amount, Digest, Name, quoted};
use serde_json::{Map, Value, json};

use super::uri::{self, Reading};

pub struct Converted {
    pub object: Option<Value>,
    /// What was not carried over, or needs a further step.
    pub notes: Vec<String>,
}

/// Fields are taken out of `spec` as they are used, so that whatever is left can be named.
struct Reader {
    spec: Map<String, Value>,
    notes: Vec<String>,
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(
        || {
            if value.is_null() {
                String::new()
            } else {
                value.to_string()
            }
        },
        |text| text.trim().into(),
    )
}

fn our_name(theirs: &str) -> Name {
    theirs
        .parse()
        .unwrap_or_else(|_| Name::slug(theirs, &Digest::of(theirs).prefix(4)))
}

pub fn convert(given: &Value) -> Converted {
    let kind = text(&given["kind"]);
    let name = text(&given["metadata"]["name"]);
    let namespace = text(&given["metadata"]["namespace"]);
    let mut it = Reader {
        spec: given["spec"].as_object().cloned().unwrap_or_default(),
        notes: Vec::new(),
    };
    let ours = match kind.as_str() {
        _ if name.is_empty() => Err("it has no name".into()),
        "LocalModelNodeGroup" => it.group().map(|spec| ("CacheNodeGroup", spec)),
        "LocalModelNamespaceCache" => it.model().map(|spec| ("CachedModel", spec)),
        "LocalModelCache" => it.model().map(|mut spec| {
            spec["namespaceSelector"] = json!({});
            it.notes
                .push("it gets a claim in every namespace; narrow its namespaceSelector if that is too many".into());
            ("ClusterCachedModel", spec)
        }),
        _ => Err("it is of no kind that has a counterpart".into()),
    };
    let object =
        ours.map_err(|why: String| it.notes = vec![format!("left out, since {why}")]).ok().map(|(kind, spec)| {
            it.notes.extend(it.spec.keys().map(|field| format!("spec.{} is not carried over", field.escape_debug())));
            let mut metadata = json!({ "name": our_name(&name) });
            if metadata["name"] != name {
                it.notes.push(format!("it is named {} now, since names must be DNS labels", text(&metadata["name"])));
            }
            if kind == "CachedModel" && !namespace.is_empty() {
                metadata["namespace"] = json!(namespace);
            }
            if let Some(labels) = given["metadata"]["labels"].as_object() {
                metadata["labels"] = labels.iter().map(|(key, value)| (key.clone(), text(value))).collect();
            }
            let annotations = given["metadata"]["annotations"].as_object().into_iter().flatten();
            for (key, value) in annotations.filter(|(key, _)| !key.starts_with("kubectl.kubernetes.io/")) {
                metadata["annotations"][key] = json!(text(value));
            }
            json!({ "apiVersion": "modelcache.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec })
        });
    Converted {
        object,
        notes: it
            .notes
            .iter()
            .map(|note| format!("{} {}: {note}", kind.escape_debug(), quoted(&name)))
            .collect(),
    }
}

impl Reader {
    fn take(&mut self, field: &str) -> Value {
        self.spec.remove(field).unwrap_or_default()
    }

    fn group(&mut self) -> Result<Value, String> {
        let volume = self.take("persistentVolumeSpec");
        let terms = &volume["nodeAffinity"]["required"];
        if !terms["nodeSelectorTerms"].is_array() {
            return Err(
                "persistentVolumeSpec.nodeAffinity.required does not say which nodes are in it"
                    .into(),
            );
        }
        let mut spec =
            json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": terms } });
        match [&volume["local"]["path"], &volume["hostPath"]["path"]]
            .map(text)
            .into_iter()
            .find(|path| !path.is_empty())
        {
            Some(path) => {
                let path = format!("{}/modelcache", path.trim_end_matches('/'));
                self.notes.push(format!(
                    "the cache goes in {}, beside KServe's files, which are fetched again and can then be deleted",
                    quoted(&path)
                ));
                spec["storage"]["local"]["path"] = json!(path);
            }
            None => self.notes.push(
                "its volume is no folder of the node, so the cache goes in /var/lib/modelcache"
                    .into(),
            ),
        }
        match text(&self.take("storageLimit")) {
            none if none.is_empty() => {}
            limit if limit.parse::<Amount>().is_ok() => spec["storage"]["limit"] = json!(limit),
            limit => self.notes.push(format!(
                "storageLimit {} is no size, and is not carried over",
                quoted(&limit)
            )),
        }
        match self.take("tolerations") {
            Value::Null => self
                .notes
                .push("add tolerations if its nodes are tainted".into()),
            tolerations => spec["tolerations"] = tolerations,
        }
        if !self.take("persistentVolumeClaimSpec").is_null() {
            self.notes
                .push("the volume's and the claim's other settings are not carried over, since we make our own".into());
        }
        Ok(spec)
    }

    fn model(&mut self) -> Result<Value, String> {
        // Early releases of KServe had one group.
        let source = text(&self.take("sourceModelUri"));
        let groups = [self.take("nodeGroups"), self.take("nodeGroup")];
        let groups = groups
            .iter()
            .flat_map(|it| {
                it.as_array()
                    .map_or(std::slice::from_ref(it), Vec::as_slice)
            })
            .map(text);
        let groups: Vec<_> = groups
            .filter(|name| !name.is_empty())
            .map(|name| our_name(&name))
            .collect();
        if source.is_empty() || groups.is_empty() {
            return Err("it lacks sourceModelUri or nodeGroups".into());
        }
        let Reading {
            source,
            unpack,
            note,
        } = uri::read(&source);
        self.notes.extend(note);
        let mut spec = json!({ "source": source, "nodeGroups": groups });
        if unpack {
            spec["unpack"] = json!(true);
        }
        let account = text(&self.take("serviceAccountName"));
        if !account.is_empty() {
            let place = "in the model's namespace, or for a ClusterCachedModel in modelcache's own";
            self.notes.push(format!(
                "the ServiceAccount {} must be {place}, with a Role that lends it to us",
                quoted(&account)
            ));
            spec["serviceAccountName"] = json!(account);
        }
        if !self.take("storage").is_null() {
            self.notes.push(
                "spec.storage is not carried over; put its keys and endpoint in a Secret, and name that in secretRef"
                    .into(),
            );
        }
        if !self.take("modelSize").is_null() {
            self.notes
                .push("modelSize is not carried over, since the origin tells the size".into());
        }
        Ok(spec)
    }
}
