//! Names for the layers that Docker and Ollama know by their media types alone. No I/O.

use super::manifest::Descriptor;

const DOCKER: &str = "application/vnd.docker.ai.";
const OLLAMA: &str = "application/vnd.ollama.image.";

pub fn is_license(layer: &Descriptor) -> bool {
    layer.media_type().ends_with(".license")
}

pub fn is_tensor(layer: &Descriptor) -> bool {
    layer.media_type().strip_prefix(OLLAMA) == Some("tensor")
}

/// Docker's are the names that it unpacks to. Ollama has none, so its small files are named as on the Hub.
/// `format` is that of the weights, as a ModelPack's config gives it.
pub fn of(layer: &Descriptor, format: &str) -> Option<String> {
    let media_type = layer.media_type();
    let name = match (
        media_type.strip_prefix(DOCKER),
        media_type.strip_prefix(OLLAMA),
    ) {
        (Some("gguf.v3" | "model.file.v1+gguf"), _) | (_, Some("model")) => "model.gguf",
        (Some("safetensors"), _) => "model.safetensors",
        (Some("dduf"), _) => "model.dduf",
        (Some("mmproj" | "gguf.v3.mmproj"), _) => "model.mmproj",
        (Some("chat.template.jinja"), _) => "template.jinja",
        (Some("gguf.v3.lora"), _) | (_, Some("adapter")) => "adapter.gguf",
        (Some("license"), _) | (_, Some("license")) => "LICENSE",
        (_, Some("projector")) => "mmproj.gguf",
        (_, Some("draft")) => "draft.gguf",
        (_, Some(kind @ ("template" | "prompt" | "system" | "params" | "messages" | "embed"))) => {
            kind
        }
        (_, Some("json")) => layer.name.as_deref()?,
        (_, Some("tensor")) => {
            return Some(format!("tensors/{}.safetensors", layer.name.as_deref()?));
        }
        // Docker's models, relabelled as ModelPacks.
        _ => match (media_type.rsplit_once(".model.weight.v1.")?.1, format) {
            ("gguf", _) | ("raw", "gguf") => "model.gguf",
            ("safetensors", _) | ("raw", "safetensors") => "model.safetensors",
            _ => return None,
        },
    };
    Some(name.into())
}

/// For the layer with this `number`, from 1, among `count` that would have one name.
pub fn numbered(name: &str, layer: &Descriptor, number: usize, count: usize) -> String {
    let is_shard = ["model.gguf", "model.safetensors"].contains(&name)
        && !layer.media_type().starts_with(OLLAMA);
    match name.rsplit_once('.') {
        _ if count == 1 => name.into(),
        Some((stem, extension)) if is_shard => {
            format!("{stem}-{number:05}-of-{count:05}.{extension}")
        }
        Some((stem, extension)) => format!("{stem}-{number}.{extension}"),
        None => format!("{name}-{number}"),
    }
}
