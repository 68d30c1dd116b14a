/// One section of an AWS credentials or config file, with its keys in upper case and starting with `AWS_`.
pub fn aws_profile(text: &str, profile: &str) -> Vec<(String, String)> {
    let (mut is_inside, mut found) = (false, Vec::new());
    for line in text.lines() {
        if let Some((section, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = section.trim().trim_start_matches("profile ").trim().trim_matches(['"', '\'']) == profile;
        } else if let Some((name, value)) = line.split_once(['=', ':']).filter(|_| is_inside) {
            let value = value.split_whitespace().next().unwrap_or_default().trim_matches(['"', '\'']);
            let name = name.trim().to_ascii_uppercase();
            found.push((format!("AWS_{}", name.trim_start_matches("AWS_")), value.into()));
        }
    }
    found
}
