//! All that the latest release offers is still offered. Each list is read from both builds in the same way.

use std::{collections::BTreeSet, fs, path::Path};

use crate::harness::*;

type Names = BTreeSet<String>;

struct Build {
    binary: &'static str,
    source: String,
}

impl Build {
    fn read(&self, path: &str) -> String {
        fs::read_to_string(format!("{}/{path}", self.source)).unwrap()
    }

    fn yaml(&self, path: &str) -> Value {
        serde_saphyr::from_str(&self.read(path)).unwrap()
    }

    /// The source folder of a library. The release has those at its top level.
    fn library(&self, name: &str) -> String {
        let folder = format!("crates/{name}/src");
        if Path::new(&self.source).join(&folder).exists() {
            folder
        } else {
            format!("{name}/src")
        }
    }

    /// The Rust files below a folder as one text, without their unit tests.
    fn code(&self, folder: &str) -> String {
        let mut code = String::new();
        for file in files_in(&Path::new(&self.source).join(folder)) {
            if !file.ends_with("tests.rs") && !file.ends_with("testing.rs") {
                let text = self.read(&format!("{folder}/{file}"));
                code += text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            }
        }
        code
    }
}

/// `sample` is in the release's list, which shows that the list is read right.
#[track_caller]
fn assert_none_is_lost(sample: &[&str], list: impl Fn(&Build) -> Names) {
    let released = list(&Build {
        binary: RELEASED,
        source: of_release("source"),
    });
    let present = list(&Build {
        binary: BINARY,
        source: format!("{CHART}/../.."),
    });
    assert!(
        sample.iter().all(|it| released.contains(*it)),
        "{released:#?}"
    );
    println!("{} names", released.len());
    let lost: Vec<_> = released.difference(&present).collect();
    assert!(
        lost.is_empty(),
        "the release offers these, and this build does not: {lost:#?}"
    );
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The completion script has the hidden commands too.
fn commands(sandbox: &Sandbox, build: &Build) -> Names {
    let script = sandbox
        .spawn_program(build.binary, &["completions", "bash"])
        .finish()
        .succeeds()
        .stdout;
    let names = script
        .lines()
        .filter_map(|line| line.trim().strip_prefix("modelcache,")?.strip_suffix(')'));
    names
        .filter(|name| *name != "help")
        .map(String::from)
        .collect()
}

#[test]
fn no_command_flag_or_variable_of_a_flag_is_lost() {
    let sandbox = Sandbox::new();
    let sample = [
        "pull --cache-dir",
        "wait -n",
        "daemon MODELCACHE_LIMIT",
        "ls --output json",
        "prepare --help",
    ];
    assert_none_is_lost(&sample, |build| {
        let mut names = Names::new();
        for command in commands(&sandbox, build) {
            let help = sandbox
                .spawn_with(&[("COLUMNS", "1000")], build.binary, &[&command, "-h"])
                .finish()
                .succeeds()
                .stdout;
            let mut flag = "";
            for line in help.lines().map(str::trim) {
                for word in line
                    .split([' ', ','])
                    .filter(|it| !it.is_empty())
                    .take_while(|it| it.starts_with('-') && it.len() > 1)
                {
                    flag = word;
                    names.insert(format!("{command} {flag}"));
                }
                let bracketed =
                    |label: &str| line.split_once(label).and_then(|it| it.1.split(']').next());
                names.extend(bracketed("[env: ").map(|variable| format!("{command} {variable}")));
                let values = bracketed("[possible values: ")
                    .into_iter()
                    .flat_map(|it| it.split(", "));
                names.extend(values.map(|value| format!("{command} {flag} {value}")));
            }
        }
        names
    });
}

/// No command lists these, so they are read from the code.
#[test]
fn no_other_variable_secret_key_label_or_annotation_is_lost() {
    let sample = [
        "HF_TOKEN",
        "AWS_PROFILE",
        "SSL_CERT_FILE",
        "serving.kserve.io/s3-region",
        "modelcache.dev/refresh",
    ];
    assert_none_is_lost(&sample, |build| {
        let origin = build.library("origin");
        let folders = ["cli/src", "controlplane/src", "daemon/src", &origin];
        let code = folders.map(|folder| build.code(folder)).concat();
        let is_variable = |it: &str| {
            it.contains('_')
                && it
                    .chars()
                    .all(|c| c.is_ascii_uppercase() || "_3".contains(c))
        };
        let is_key = |it: &str| {
            ["modelcache.dev/", "serving.kserve.io/"]
                .iter()
                .any(|domain| it.contains(domain))
        };
        let quoted = code
            .split('"')
            .filter(|it| words(it).count() == 1 && (is_variable(it) || is_key(it)));
        let keys = build.read(&format!("{origin}/credentials/names.rs"));
        let declared = keys
            .split("\nnames!(")
            .skip(1)
            .flat_map(|list| words(list.split(");").next().unwrap()));
        quoted
            .chain(declared.filter(|it| is_variable(it)))
            .map(String::from)
            .collect()
    });
}

#[test]
fn no_proto_field_is_lost_or_changed() {
    let present = format!("{CHART}/../../proto");
    let released = of_release("source/proto");
    Sandbox::new()
        .spawn_program("buf", &["breaking", &present, "--against", &released])
        .finish()
        .succeeds();
}

/// The path of each field in a JSON schema, with each type and each value of an enum.
fn fields(schema: &Value, root: &Value, path: &str, found: &mut Names) {
    if let Some(reference) = schema["$ref"].as_str() {
        return fields(root.pointer(&reference[1..]).unwrap(), root, path, found);
    }
    found.insert(path.into());
    let types = items(&schema["type"]).chain(Some(&schema["type"]).filter(|it| it.is_string()));
    found.extend(types.map(|it| format!("{path}: {}", text(it))));
    found.extend(items(&schema["enum"]).map(|value| format!("{path} = {value}")));
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        fields(field, root, &format!("{path}.{name}"), found);
    }
    for inner in [&schema["items"], &schema["additionalProperties"]]
        .into_iter()
        .filter(|it| it.is_object())
    {
        fields(inner, root, &format!("{path}.*"), found);
    }
    ["allOf", "anyOf", "oneOf"]
        .iter()
        .flat_map(|it| items(&schema[it]))
        .for_each(|it| fields(it, root, path, found));
}

#[test]
fn no_resource_field_is_lost() {
    let sample = [
        "CachedModel/v1alpha1.spec.copies: integer",
        "CachedModel/v1alpha1.status.conditions.*.reason",
        "cmodel",
    ];
    assert_none_is_lost(&sample, |build| {
        let mut found = Names::new();
        for file in files_in(&Path::new(&build.source).join("charts/modelcache/crds")) {
            let spec = build.yaml(&format!("charts/modelcache/crds/{file}"))["spec"].clone();
            found.extend(items(&spec["names"]["shortNames"]).map(|name| text(name).into()));
            for version in items(&spec["versions"]).filter(|it| it["served"] == true) {
                let kind = format!(
                    "{}/{}",
                    text(&spec["names"]["kind"]),
                    text(&version["name"])
                );
                fields(
                    &version["schema"]["openAPIV3Schema"],
                    &Value::Null,
                    &kind,
                    &mut found,
                );
            }
        }
        found
    });
}

#[test]
fn no_chart_value_is_lost_and_the_releases_own_values_are_enough() {
    assert_none_is_lost(
        &[".image.tag: string", ".nodeGroups.*.storage.local.path"],
        |build| {
            let schema: Value =
                serde_json::from_str(&build.read("charts/modelcache/values.schema.json")).unwrap();
            let mut found = Names::new();
            fields(&schema, &schema, "", &mut found);
            found
        },
    );

    // With --reuse-values, Helm takes the old chart's defaults for the new one's.
    let sandbox = Sandbox::new();
    sandbox
        .spawn_program("cp", &["-r", CHART, "chart"])
        .finish()
        .succeeds();
    fs::copy(
        of_release("source/charts/modelcache/values.yaml"),
        sandbox.path("chart/values.yaml"),
    )
    .unwrap();
    sandbox
        .spawn_program("helm", &["template", "./chart"])
        .finish()
        .succeeds();
}

#[test]
fn no_metric_or_label_of_one_is_lost() {
    let sample = [
        "modelcache_hits counter",
        "modelcache_misses_total{reason}",
        "modelcache_nodes{group}",
    ];
    assert_none_is_lost(&sample, |build| {
        let sandbox = Sandbox::new();
        sandbox.model("o/m", MIB);
        let control_plane =
            sandbox.server_of(build.binary, &["controlplane", "--state-dir", "state"]);
        let daemon = sandbox.server_of(
            build.binary,
            &["daemon", "--control-plane", &control_plane.address],
        );
        control_plane.cache("m", 1);
        daemon.miss(json!({ "name": "absent" }));

        let mut found = Names::new();
        for line in [&daemon, &control_plane]
            .map(|it| it.page("/metrics"))
            .concat()
            .lines()
        {
            found.extend(line.strip_prefix("# TYPE ").map(String::from));
            if let Some((series, labels)) = line.split_once('{').filter(|_| !line.starts_with('#'))
            {
                let labels = labels.split(',').filter_map(|it| it.split_once('='));
                found.extend(labels.map(|(label, _)| format!("{series}{{{label}}}")));
            }
        }
        found
    });
}
