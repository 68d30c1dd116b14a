//! Describes the node's processor. Kernels for the CPU are compiled for its exact instructions.

use std::{env::consts::ARCH, fs};

use modelcache_manifest::Digest;

/// The fields of `/proc/cpuinfo` that name the model, on x86 and on Arm.
const FIELDS: [&str; 5] = [
    "vendor_id",
    "cpu family",
    "model",
    "CPU implementer",
    "CPU part",
];
/// The flags that stand for vector and matrix instructions start with one of these. Others come
/// and go with the kernel and the microcode.
const INSTRUCTION_PREFIXES: [&str; 10] = [
    "amx", "asimd", "avx", "bf16", "f16c", "fma", "i8mm", "sme", "sse", "sve",
];

pub fn describe() -> String {
    description_of(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default())
}

fn description_of(cpu_info: &str) -> String {
    let mut words = vec![ARCH.to_owned()];
    let first_core = cpu_info.lines().take_while(|line| !line.is_empty());
    for (name, value) in first_core.filter_map(|line| line.split_once(':')) {
        match name.trim() {
            "flags" | "Features" => words.push(hash_of_instructions(value)),
            name if FIELDS.contains(&name) => words.push(value.trim().into()),
            _ => {}
        }
    }
    words.join(" ")
}

fn hash_of_instructions(flags: &str) -> String {
    let is_instruction = |flag: &&str| {
        let mut prefixes = INSTRUCTION_PREFIXES.iter();
        prefixes.any(|prefix| flag.starts_with(prefix))
    };
    let mut instructions: Vec<_> = flags.split_whitespace().filter(is_instruction).collect();
    instructions.sort_unstable();
    Digest::of_fields(instructions).prefix(8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_model_and_its_instructions_count() {
        let describe = |model: u32, megahertz: u32, flags: &str| {
            description_of(&format!(
                "vendor_id\t: GenuineIntel\nmodel\t\t: {model}\ncpu MHz\t\t: {megahertz}\n\
                 flags\t\t: {flags}\n\nmodel\t\t: {model}\n"
            ))
        };
        let usual = describe(143, 2000, "fpu avx2 amx_tile");
        assert_eq!(usual, describe(143, 3100, "fpu amx_tile avx2 ibpb"));
        assert_ne!(usual, describe(143, 2000, "fpu avx2"));
        assert_ne!(usual, describe(106, 2000, "fpu avx2 amx_tile"));
    }
}
