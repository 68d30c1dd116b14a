//! Reads and edits the lists in a pod's JSON. A missing list counts as an empty one.

use serde_json::Value;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Creates the list if it is missing.
pub fn items_mut(list: &mut Value) -> &mut Vec<Value> {
    if !list.is_array() {
        *list = Value::Array(Vec::new());
    }
    list.as_array_mut().expect("it has just been made one")
}

/// Returns the list's item whose field `key` equals that of `item`. If there is none, `item` is
/// appended and returned.
pub fn find_or_push<'a>(list: &'a mut Value, key: &str, item: Value) -> &'a mut Value {
    let items = items_mut(list);
    let existing = items.iter().position(|other| other[key] == item[key]);
    let index = match existing {
        Some(index) => index,
        None => {
            items.push(item);
            items.len() - 1
        }
    };
    &mut items[index]
}
