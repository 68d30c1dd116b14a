//! Gives file names to the layers that Docker and Ollama identify only by their media types. This
//! module does no I/O.

use modelcache_manifest::oci::Descriptor;

const DOCKER: &str = "application/vnd.docker.ai.";
const OLLAMA: &str = "application/vnd.ollama.image.";

pub fn is_tensor(layer: &Descriptor) -> bool {
    layer.media_type().strip_prefix(OLLAMA) == Some("tensor")
}

/// Returns the default name of a layer, if its media type has one. `weights_format` comes from a
/// ModelPack's config.
pub fn of(layer: &Descriptor, weights_format: &str) -> Option<String> {
    let media_type = layer.media_type();
    if let Some(kind) = media_type.strip_prefix(DOCKER)
        && let Some(name) = docker_name(kind)
    {
        return Some(name.into());
    }
    if let Some(kind) = media_type.strip_prefix(OLLAMA)
        && let Some(name) = ollama_name(kind, layer)
    {
        return Some(name);
    }
    model_pack_name(media_type, weights_format).map(String::from)
}

/// Returns the name that Docker itself unpacks a layer to.
fn docker_name(kind: &str) -> Option<&'static str> {
    match kind {
        "gguf.v3" | "model.file.v1+gguf" => Some("model.gguf"),
        "safetensors" => Some("model.safetensors"),
        "dduf" => Some("model.dduf"),
        "mmproj" | "gguf.v3.mmproj" => Some("model.mmproj"),
        "chat.template.jinja" => Some("template.jinja"),
        "gguf.v3.lora" => Some("adapter.gguf"),
        "license" => Some("LICENSE"),
        _ => None,
    }
}

/// Ollama has no file names of its own, so its small files get the names that they have on the Hub.
fn ollama_name(kind: &str, layer: &Descriptor) -> Option<String> {
    let name = match kind {
        "model" => "model.gguf",
        "adapter" => "adapter.gguf",
        "license" => "LICENSE",
        "projector" => "mmproj.gguf",
        "draft" => "draft.gguf",
        "template" | "prompt" | "system" | "params" | "messages" | "embed" => kind,
        "json" => layer.name.as_deref()?,
        "tensor" => return Some(format!("tensors/{}.safetensors", layer.name.as_deref()?)),
        _ => return None,
    };
    Some(name.into())
}

/// Names the weights of a Docker model that was relabelled as a ModelPack.
fn model_pack_name(media_type: &str, weights_format: &str) -> Option<&'static str> {
    let (_, kind) = media_type.rsplit_once(".model.weight.v1.")?;
    match (kind, weights_format) {
        ("gguf", _) | ("raw", "gguf") => Some("model.gguf"),
        ("safetensors", _) | ("raw", "safetensors") => Some("model.safetensors"),
        _ => None,
    }
}

/// Returns a unique name for one of `count` layers that would all be called `name`. `number` is the
/// layer's position among them, and starts at 1.
pub fn numbered(name: &str, layer: &Descriptor, number: usize, count: usize) -> String {
    if count == 1 {
        return name.into();
    }
    let Some((stem, extension)) = name.rsplit_once('.') else {
        return format!("{name}-{number}");
    };

    let is_weights = ["model.gguf", "model.safetensors"].contains(&name);
    let is_shard = is_weights && !layer.media_type().starts_with(OLLAMA);
    if is_shard {
        format!("{stem}-{number:05}-of-{count:05}.{extension}")
    } else {
        format!("{stem}-{number}.{extension}")
    }
}
