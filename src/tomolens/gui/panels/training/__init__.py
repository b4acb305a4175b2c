"""The Train panel, with its pages, dialogs and controller."""
