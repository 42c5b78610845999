//! Tells listeners of each new item, on the thread that made it.

use std::sync::{Arc, Mutex, Weak};

use runlag_sync::lock;

type Callback<T> = dyn Fn(&T) + Send + Sync;

pub struct Feed<T>(Mutex<Vec<Weak<Callback<T>>>>);

/// Hears no more once it is dropped.
pub struct Listener<T> {
    _callback: Arc<Callback<T>>,
}

impl<T> Default for Feed<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Feed<T> {
    /// `callback` must not block, because the publisher waits for it.
    #[must_use]
    pub fn listen(&self, callback: impl Fn(&T) + Send + Sync + 'static) -> Listener<T> {
        let callback: Arc<Callback<T>> = Arc::new(callback);
        let mut callbacks = lock(&self.0);
        callbacks.retain(|callback| callback.strong_count() > 0);
        callbacks.push(Arc::downgrade(&callback));
        Listener { _callback: callback }
    }

    pub fn publish(&self, item: &T) {
        for callback in lock(&self.0).iter().filter_map(Weak::upgrade) {
            callback(item);
        }
    }
}
