from PyInstaller.utils.hooks import collect_data_files, copy_metadata

# llguidance reads its own version when it is imported.
datas = collect_data_files("llamacore", includes=["**/*.html", "**/*.css", "**/*.js"]) + copy_metadata(
    "llguidance"
)
