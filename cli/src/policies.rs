//! Reads the signers and the ModelPolicies that a command's flags name.

use std::{io::Read, path::Path};

use modelcache_controlplane::{ModelPolicy, ScopedPolicy};
use modelcache_manifest::{Error, Policy, Result, Signer, decoded_text, quoted};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::args::{PolicyFileArgs, SignerArgs};

/// Kubernetes stores no larger object.
const MAX_FILE_BYTES: u64 = 2 << 20;

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content))
        .map_err(|error| Error::invalid(format!("cannot read it: {error}; check the path")))?;
    if content.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::invalid(
            "it has more than 2 MiB, which is the limit; check the path",
        ));
    }
    Ok(content)
}

impl SignerArgs {
    /// The signers make one policy. A file's policies all apply, whichever namespaces they select.
    pub fn policies(&self) -> Result<Vec<Policy>> {
        let signer = |path: &Path| {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let identity = self.signer_identity.as_deref();
            let mut signer = Signer::of_file(name.into(), &read(path)?, identity)?;
            signer.name = signer.identity.clone().unwrap_or(signer.name);
            Ok::<_, Error>(signer)
        };
        let mut signers = Vec::new();
        for path in &self.signer {
            let flag = format!("--signer {}", path.display());
            signers.push(signer(path).map_err(|error| error.about(flag))?);
        }
        if self.signer_identity.is_some() && signers.iter().all(|it| it.identity.is_none()) {
            return Err(Error::invalid(
                "--signer-identity is for a certificate; give the root certificate as --signer",
            ));
        }

        let scoped = self.files.read()?.into_iter();
        let mut policies = Vec::from_iter(scoped.map(|scoped| Policy::clone(&scoped.policy)));
        if !signers.is_empty() {
            policies.push(Policy {
                signers: Some(signers),
                ..Policy::default()
            });
        }
        Ok(policies)
    }
}

impl PolicyFileArgs {
    /// They are sorted by name.
    pub fn read(&self) -> Result<Vec<ScopedPolicy>> {
        let mut all = Vec::new();
        for path in &self.policy {
            let outcome = read(path).and_then(|content| parse(&decoded_text(&content)?));
            all.extend(
                outcome.map_err(|error| error.about(format!("--policy {}", path.display())))?,
            );
        }
        all.sort_by(|a, b| a.policy.name.cmp(&b.policy.name));
        if let Some(pair) = all
            .windows(2)
            .find(|it| it[0].policy.name == it[1].policy.name)
        {
            let name = quoted(&pair[0].policy.name);
            return Err(Error::invalid(format!(
                "two policies are named {name}; rename one"
            )));
        }
        Ok(all)
    }
}

/// Takes YAML documents, or a list as `kubectl get` prints it.
fn parse(text: &str) -> Result<Vec<ScopedPolicy>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.lines().next().unwrap_or_default();
        Error::invalid(format!("it is no YAML ({}); fix it", quoted(cause)))
    })?;
    let objects = documents
        .iter()
        .flat_map(|document| match document["items"].as_array() {
            Some(items) => items.as_slice(),
            None => std::slice::from_ref(document),
        });
    let policies: Vec<_> = objects.map(parse_object).collect::<Result<_>>()?;
    if policies.is_empty() {
        return Err(Error::invalid("it has no ModelPolicy; check the path"));
    }
    Ok(policies)
}

fn parse_object(object: &Value) -> Result<ScopedPolicy> {
    let name = object["metadata"]["name"].as_str();
    let is_policy = object["kind"] == "ModelPolicy";
    let (Some(name), Some(spec), true) = (name, object["spec"].as_object(), is_policy) else {
        return Err(Error::invalid(
            "each document needs kind: ModelPolicy, a metadata.name and a spec",
        ));
    };
    let parse_spec = || {
        let mut rules = spec.clone();
        let selector = rules.remove("namespaceSelector").unwrap_or_default();
        let mut policy = ModelPolicy::new(name, Default::default());
        policy.spec.namespace_selector = parse_strictly(selector)?;
        policy.spec.rules = parse_strictly(rules.into())?;
        policy.check().map(|()| policy.scoped())
    };
    parse_spec().map_err(|error| error.about(format!("the policy {}", quoted(name))))
}

/// A misspelt field is refused, since its rule would be dropped in silence.
fn parse_strictly<T: DeserializeOwned>(value: Value) -> Result<T> {
    let mut unknown = None;
    let parsed = serde_ignored::deserialize(value, |path| {
        let path = path.to_string();
        unknown.get_or_insert(path.rsplit('.').next().unwrap_or_default().to_owned());
    });
    match unknown {
        Some(field) => Err(Error::invalid(format!(
            "its spec has the unknown field {}; fix that name",
            quoted(&field)
        ))),
        None => parsed
            .map_err(|error| Error::invalid(format!("its spec is malformed ({error}); fix it"))),
    }
}
