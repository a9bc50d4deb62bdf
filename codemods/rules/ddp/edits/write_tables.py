"""The calls of other packages that write. Names that start with `save` or `write` need no entry."""

FILE_SYSTEM_FUNCTIONS = {
    "distutils.dir_util.copy_tree",
    "distutils.dir_util.mkpath",
    "os.link",
    "os.makedirs",
    "os.mkdir",
    "os.mknod",
    "os.remove",
    "os.removedirs",
    "os.rename",
    "os.renames",
    "os.replace",
    "os.rmdir",
    "os.symlink",
    "os.truncate",
    "os.unlink",
    "shutil.copytree",
    "shutil.make_archive",
    "shutil.move",
    "shutil.rmtree",
    "shutil.unpack_archive",
}
"""Functions that make, move or remove files and folders."""

COPY_FUNCTIONS = {
    "shutil.copy",
    "shutil.copy2",
    "shutil.copyfile",
}
"""Functions that copy one file to their second argument."""

OTHER_FUNCTIONS = {
    "diffusers.utils.export_to_gif",
    "diffusers.utils.export_to_video",
    "ffmpeg.run",
    "hickle.dump",
    "joblib.dump",
    "mmcv.dump",
    "mmcv.mkdir_or_exist",
    "mmcv.symlink",
    "mmengine.dump",
    "mmengine.mkdir_or_exist",
    "os.chmod",
    "os.fdatasync",
    "os.fsync",
    "os.system",
    "subprocess.call",
    "subprocess.check_call",
    "subprocess.check_output",
    "subprocess.getoutput",
    "subprocess.getstatusoutput",
    "subprocess.run",
    "tempfile.mkdtemp",
    "tensorflow.io.gfile.copy",
    "tensorflow.io.gfile.remove",
    "tensorflow.io.gfile.rename",
    "tensorflow.io.gfile.rmtree",
    "tensorflow.io.write_file",
    "timm.utils.get_outdir",
    "timm.utils.update_summary",
    "torch.onnx.export",
    "wandb.login",
    "wandb.sweep",
}
"""Any other function that only rank 0 should call, by its dotted name. Most new entries go here."""

FILE_SYSTEM_METHODS = {
    "extractall",
    "hardlink_to",
    "makedirs",
    "makedirs_p",
    "mkdir",
    "mkdir_p",
    "remove_p",
    "rmdir",
    "rmdir_p",
    "rmtree",
    "rmtree_p",
    "symlink_to",
    "touch",
    "unlink",
}
"""Methods of a path or an archive that make or remove files and folders."""

METHODS_TAKING_A_PATH = {
    "to_csv",
    "to_excel",
    "to_feather",
    "to_filename",
    "to_hdf",
    "to_html",
    "to_json",
    "to_json_file",
    "to_latex",
    "to_netcdf",
    "to_parquet",
    "to_pickle",
    "to_yaml_file",
    "tofile",
    "write_html",
    "write_image",
    "write_png",
    "write_videofile",
}
"""Methods that write a file if they are given a path."""

PATH_WRITE_METHODS = {
    "write_bytes",
    "write_text",
}
"""Methods that write to the path which they are called on."""

UPLOADS = {
    "create_commit",
    "create_repo",
    "push_to_hub",
    "upload_file",
    "upload_folder",
}
"""Functions and methods that upload, by their last name."""
