UPLOAD = "upload"
DOWNLOAD = "download"
